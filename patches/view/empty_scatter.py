"""A write to a slice raises for an empty input, if two of its sizes depend on the data.

The write becomes a scatter, which copies the storage up to the last element. With no elements that
length comes out negative, and the trace asserts that it is not. Here it is at least 0.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, _prims_common

from ...base import record
from ...base.edit import Edit, Function
from ...base.examples import has_unbacked
from ...base.layouts import at_least_0, is_strided, may_be_negative
from .._analysis.traits import Trait, has
from .._hooks.fakes import FAKE, in_same_place
from .._hooks.op_rules import OpRule
from .._infra.demo import Demo, masks, rand


def _tell(op: object) -> None:
    record.note_traced("view.empty_scatter", op, "allows for an empty input")


def _required_length(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    length = original(*args, **kwargs)
    if may_be_negative(length):
        _tell("a scatter")
    return at_least_0(length)


def _fake(mode: Any, func: Any, args: Any, kwargs: Any) -> Any:
    """ATen's kernels take the length from the storage itself."""
    x, *others = args
    if not (is_strided(x) and has_unbacked(x) and may_be_negative(x.untyped_storage().nbytes())):
        return NotImplemented
    _tell(func)
    return mode.dispatch(func, (), (in_same_place(mode, x), *others), kwargs)


def _copies_storage(op: Any) -> bool:
    return op is torch.ops.aten.copy.default or has(op, Trait.COPIES_STORAGE)


def install(edit: Edit) -> None:
    edit.wrap(_prims_common, "compute_required_storage_length", _required_length)
    edit.register(FAKE, OpRule(_copies_storage, _fake))


SYMPTOM = "crash: 0 <= u0 + (u0 - 1)*Max(1, u0)"


def demo(device: str) -> Demo:
    def fn(x: Tensor, keep: Tensor) -> Tensor:
        rows = x[keep]
        scores = rows @ rows.t()
        scores[::2, ::2] += 1
        return scores

    return Demo(fn, [(rand(device, 6, 3), keep) for keep in masks(device, 6, 4, 0)])
