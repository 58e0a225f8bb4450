"""A custom op that is unknown to autograd cannot update what an autograd function passed through.

"Output 0 of ... is a view and is being modified inplace": the update is carried back to the input
by a `copy_` that autograd does see. Here it stays as unseen as it is in eager.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor

from ...base import record
from ...base.edit import Edit
from ...base.operators import is_custom, written_arguments, written_values
from .._hooks.functionalize import AFTER, Call
from .._hooks.op_rules import OpRule
from .._infra.demo import Demo, ops, rand

_SEEN_BY = ("ADInplaceOrView", "Autograd", "CompositeImplicitAutograd")


def _is_custom_update(op: Any) -> bool:
    return is_custom(op) and bool(written_arguments(op))


def _hide(call: Call) -> None:
    if any(torch._C._dispatch_has_kernel_for_dispatch_key(call.op.name(), key) for key in _SEEN_BY):
        return
    for tensor in written_values(call.op, call.args, call.kwargs):
        if isinstance(tensor, FunctionalTensor) and tensor.requires_grad:
            tensor.mark_mutation_hidden_from_autograd()
            record.note_traced("ops.unseen_update", call.op, "updates behind autograd's back")


def install(edit: Edit) -> None:
    edit.need(FunctionalTensor, "mark_mutation_hidden_from_autograd")
    edit.register(AFTER, OpRule(_is_custom_update, _hide))


SYMPTOM = "crash: is a view and is being modified inplace"


class _PassThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * 2


def demo(device: str) -> Demo:
    bump_, before = ops().bump_, torch.compiler.disable(lambda x: _PassThrough.apply(x * 1))

    def fn(x: Tensor) -> tuple[Tensor]:
        bump_(y := before(x))
        return (y * 3,)

    return Demo(fn, [(rand(device, 4, grad=True),)], then=lambda y: y)
