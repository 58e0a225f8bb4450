"""A write through `unfold` zeroes the elements that no window covers.

The trace carries the write back to the base with the gradient formula of `unfold`, which knows
nothing of what was there. And it refuses a write through `as_strided` on a view. Here the write
goes through slices of the same elements, or else through the equivalent `as_strided` view of the
base, which can cost a copy of all its storage.

https://github.com/pytorch/pytorch/pull/198105
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor

from ...base import record
from ...base.edit import Edit
from ...base.examples import has_unbacked
from ...base.layouts import is_slice, lies_in
from .._analysis.updates import Step, base_of, steps_still_hold, steps_to, value_of
from .._hooks.functionalize import REDISPATCH, Call, Scatter, redirected
from .._hooks.op_rules import OpRule, one_of, writes
from .._infra.demo import Demo, rand

aten = torch.ops.aten


def _is_unfold(step: Step) -> bool:
    return step.op is aten.unfold.default


def _loses_nothing(base: Tensor, steps: Sequence[Step]) -> bool:
    """Whether torch's own way back is right: one `unfold`, which tiles a contiguous base.

    It reads every size as a plain integer, so none may depend on the data.
    """
    if has_unbacked(base):
        return False
    if not (_is_unfold(steps[0]) and base.dim() and lies_in(base, range(base.dim()))):
        return False
    dim, size, step = steps[0].args
    numbers = all(isinstance(n, int) for n in (base.size(dim), size, step))
    return numbers and size == step and base.size(dim) % size == 0 and len(steps) == 1


def _is_window(tensor: FunctionalTensor) -> bool:
    base, steps = base_of(tensor), steps_to(tensor)
    ops = [step.op for step in steps]
    cut = aten.unfold.default in ops or aten.as_strided.default in ops[1:]
    return cut and base.dtype == tensor.dtype and not _loses_nothing(base, steps)


def _unfolded(scatters: list[Scatter], x: Tensor, dim: int, size: int, step: int) -> Tensor:
    """`x.unfold` for windows that do not overlap, by ops whose way back is right."""
    dim %= x.dim()
    count = (x.size(dim) - size) // step + 1
    if size == step and count * step == x.size(dim):
        return x.unflatten(dim, (count, size)).movedim(dim + 1, -1)
    # The last gap may be cut short. And other backends put a slice back by cloning its storage.
    if count * step <= x.size(dim) and (
        record.thread.in_inductor or not is_slice(value_of(base_of(x)))
    ):
        rows = x.narrow(dim, 0, count * step).unflatten(dim, (count, step))
    else:
        index = torch.arange(x.size(dim), device=x.device).unfold(0, size, step).flatten()
        picked = x.index_select(dim, index)
        scatters.append(partial(x.index_copy_, dim, index, picked))
        rows = picked.unflatten(dim, (count, size))
    return rows.narrow(dim + 1, 0, size).movedim(dim + 1, -1)


def _by_slices(tensor: FunctionalTensor, scatters: list[Scatter]) -> Tensor | None:
    view: Tensor = base_of(tensor)
    steps = steps_to(tensor)
    sizes = [step.args[1:] for step in steps if _is_unfold(step)]
    if (
        any(step.op is aten.as_strided.default for step in steps)
        or not all(isinstance(size, int) and isinstance(n, int) and size <= n for size, n in sizes)
        or has_unbacked(view)
    ):
        return None
    if not (view.dim() and steps_still_hold(tensor)):
        return None
    for step in steps:
        view = _unfolded(scatters, view, *step.args) if _is_unfold(step) else step.again(view)
    return view


def _as_window(tensor: FunctionalTensor) -> Tensor:
    base = base_of(tensor)
    inset = value_of(tensor).storage_offset() - value_of(base).storage_offset()
    return base.as_strided(tensor.shape, tensor.stride(), base.storage_offset() + inset)


def _stand_in(tensor: FunctionalTensor, scatters: list[Scatter]) -> Tensor:
    sliced = _by_slices(tensor, scatters)
    return _as_window(tensor) if sliced is None else sliced


def _unbind(call: Call, x: Tensor, dim: int = 0) -> Any:
    """The way back of `unbind` reads every size as a plain integer. That of `select` does not."""
    if not has_unbacked(x) or not isinstance(x.size(dim), int):
        return NotImplemented
    with call.mode:
        return [x.select(dim, n) for n in range(x.size(dim))]


def _pieces(call: Call) -> Any:
    return _unbind(call, *call.args, **call.kwargs)


def _redispatch(call: Call) -> Any:
    return redirected(call, "aten.unfold_write", [*filter(_is_window, call.updated)], _stand_in)


def install(edit: Edit) -> None:
    edit.register(REDISPATCH, OpRule(one_of(aten.unbind.int), _pieces))
    edit.register(REDISPATCH, OpRule(writes, _redispatch))


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        y = x + 1
        y.unfold(1, 2, 4).neg_()
        return y

    return Demo(fn, [(rand(device, 3, 10),)])
