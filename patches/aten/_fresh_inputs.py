"""An input that needs a gradient is updated in a clone. Here that keeps its gaps and its offset."""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

from ...base.edit import Edit, Function
from ...base.examples import example
from ...base.layouts import is_dense, is_slice, is_strided
from .._analysis.updates import value_before_update, value_of
from .._restride.copies import Why, relaid


class _InPlaceOf(torch.autograd.Function):
    """A new tensor and not just a new value, since autograd goes by the layout it was made with."""

    @staticmethod
    def forward(ctx: Any, clone: Any, given: Any) -> Any:
        why = Why("aten.inplace", "an updated input", "keeps its strides and its offset")
        value = relaid(value_of(clone), value_before_update(given), why, with_offset=True)
        return FunctionalTensor.to_functional(value)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        return grad, None


def _fresh_input(original: Function, idx: int, t: Any, meta: Any) -> Any:
    fresh = original(idx, t, meta)
    if fresh is t or not isinstance(fresh, FunctionalTensor) or fresh._base is not None:
        return fresh
    if is_strided(t) and is_slice(t) and (not is_dense(t) or example([t.storage_offset()]) != [0]):
        return _InPlaceOf.apply(fresh, t)
    return fresh


def install(edit: Edit) -> None:
    from torch._functorch._aot_autograd import graph_capture_wrappers

    edit.wrap(graph_capture_wrappers, "maybe_to_fresh_input", _fresh_input)
