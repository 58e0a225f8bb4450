"""`torch.cond` fails a stride assertion, or reads its operands wrongly where that is off.

The branches are compiled for the strides in the graph, but nothing holds the operands to them,
so they arrive permuted or padded. And the carries that a loop stacks for backward are taken to be
contiguous, which `torch.stack` does not promise.

Related: https://github.com/pytorch/pytorch/issues/169778
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor.codegen.wrapper import PythonWrapperCodegen, pexpr
from torch._inductor.graph import GraphLowering
from torch._ops import HigherOrderOperator
from torch.fx import Node

from ...base import record
from ...base.compat import branching_ops
from ...base.edit import Edit, Function
from .._analysis.stride_uses import argument
from .._hooks.codegen import CONFORM, Conform
from .._hooks.lowering import REQUIRE, Requirement, calls_of, of_use
from .._infra.demo import Demo, rand


def _require(graph: GraphLowering) -> Iterator[Requirement]:
    for node in calls_of(graph, *branching_ops()):
        for operand in argument(node, -1):
            if isinstance(operand, Node):
                reason = "the branches are compiled for them"
                yield from of_use(operand, node, reason, lambda each: each.meta.get("val"))


def _select(original: Function, self: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
    """A loop's backward picks a step's carry by a stride, which torch prints as sympy."""
    if "Max" in str(node.base_dim_stride):
        record.note("view.control_flow", "a loop", "steps by a data-dependent stride in backward")
        node = copy.copy(node)
        node.base_dim_stride = f"({pexpr(node.base_dim_stride)})"
    return original(self, node, *args, **kwargs)


def install(edit: Edit) -> None:
    edit.need(ir.DynamicSelectStorageOffset, "base_dim_stride")
    edit.wrap(PythonWrapperCodegen, "codegen_dynamic_select_index", _select)
    edit.register(REQUIRE, _require)
    stacks = Conform(lambda op: op.name() == "while_loop_stack_output", kind=HigherOrderOperator)
    edit.register(CONFORM, stacks)


SYMPTOM = "crash: expected size ..., stride ..."


def demo(device: str) -> Demo:
    def fn(x: Tensor, flag: Tensor) -> Tensor:
        return torch.cond(flag, lambda y: y.sin(), lambda y: y.cos(), (x.t().contiguous(),))

    return Demo(fn, [(rand(device, 4, 6), torch.tensor(True, device=device))])
