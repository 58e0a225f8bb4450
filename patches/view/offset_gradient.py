"""The gradient of a write through `as_strided` is shifted if its base has a storage offset.

Backward cuts the view again, from a buffer with the base's strides, and takes the view's offset as
it was given. So does `fill_diagonal_`. Here that buffer has the base's offset too.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...base import record
from ...base.edit import Edit
from ...base.operators import named_arguments
from .._analysis.updates import Step, steps_to
from .._hooks.functionalize import REDISPATCH, Call
from .._hooks.op_rules import OpRule, any_op
from .._infra.demo import Demo, rand

aten = torch.ops.aten
_BASES = "_strideguard_bases_with_offsets"  # on the mode, by their ids
_OFFSET = "strideguard_offset"  # in the metadata of a CopySlices node


def _names_an_offset(step: Step) -> bool:
    if step.op is not aten.as_strided.default:
        return False
    named = named_arguments(step.op, (None, *step.args), step.kwargs)
    return named.get("storage_offset") is not None


def _follow_bases(call: Call) -> None:
    """Autograd makes the node of a write only afterwards, so a later op marks it."""
    bases = vars(call.mode).setdefault(_BASES, {})
    for view in call.updated:
        if view._base is not None and any(map(_names_an_offset, steps_to(view))):
            bases[id(view._base)] = view._base
    for base in bases.values():
        was_written = type(base.grad_fn).__name__ == "CopySlices"
        if was_written and not statically_known_true(base.storage_offset() == 0):
            base.grad_fn.metadata[_OFFSET] = base.storage_offset()


def _redispatch(call: Call) -> Any:
    _follow_bases(call)
    node = call.op is aten.new_empty_strided.default and torch._C._current_autograd_node()
    if not node or (offset := node.metadata.get(_OFFSET)) is None:
        return NotImplemented
    gradient, size, stride = call.args
    record.note("view.offset_gradient", aten.as_strided.default, "finds its gradient at its offset")
    length = offset + 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    with call.mode:
        return gradient.new_empty(length).as_strided(size, stride, offset)


def install(edit: Edit) -> None:
    edit.register(REDISPATCH, OpRule(any_op, _redispatch))


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(rows: Tensor, x: Tensor) -> Tensor:
        rows.as_strided((3,), (5,), 4).copy_(x)
        return rows.cumsum(1).square()

    return Demo(fn, [(rand(device, 4, 4)[1:], rand(device, 3, grad=True))])
