"""A copy made before a custom op mutates the original holds the mutated values.

Inductor puts off a copy, such as the one to another layout, until something needs it in memory. It
does compute such readers when their source is mutated, but only after it has scheduled the op.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch._library.utils import is_builtin, zip_schema
from torch.utils._pytree import tree_leaves

from ...base import record
from ...base.edit import Edit, Function
from .._infra.demo import Demo, ops, rand


def _init(
    original: Function,
    self: Any,
    layout: Any,
    kernel: Any,
    tensor_args: Any,
    nontensor_args: Any,
    unflatten_args: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    is_op = isinstance(kernel, torch._ops.OpOverload)
    buffers = len(V.graph.buffers)
    if is_op and kernel._schema.is_mutable and not is_builtin(kernel):
        for slot, value in zip_schema(kernel._schema, *unflatten_args(tensor_args, nontensor_args)):
            if slot.alias_info and slot.alias_info.is_write:
                for written in tree_leaves(value):
                    if isinstance(written, ir.IRNode):
                        V.graph.mark_buffer_mutated(written.get_name())
    if len(V.graph.buffers) > buffers:
        what = "comes after the earlier reads of what it mutates"
        record.note("ops.early_copy", kernel, what, at=V.graph.current_node)
    original(self, layout, kernel, tensor_args, nontensor_args, unflatten_args, *args, **kwargs)


def install(edit: Edit) -> None:
    edit.wrap(ir.FallbackKernel, "__init__", _init)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    sense_ = ops().sense_

    def fn(x: Tensor) -> Tensor:
        y = torch.nn.functional.instance_norm(x)
        sense_(x)
        return y.sin()

    return Demo(fn, [(rand(device, 4, 4, 8, 8, last=True),)])
