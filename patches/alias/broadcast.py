"""A write through `expand` adds up its copies.

The trace carries the write back with the gradient formula of `expand`: the base plus the sum of
all changes. That is wrong for a fill, and for any value that is not finite. Here each element of
the base gets the value that was written to it.
"""

from __future__ import annotations

import math
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from ...base.edit import Edit
from ...base.examples import example
from ...base.layouts import is_strided, may_overlap
from ...base.operators import named_arguments
from .._analysis.traits import OBSERVES_STRIDES, Trait, has
from .._analysis.updates import Step, base_of, steps_still_hold, steps_to
from .._hooks.functionalize import REDISPATCH, Call, Scatter, redirected
from .._infra.demo import Demo, rand

aten = torch.ops.aten
_BY_STRIDES = OBSERVES_STRIDES | Trait.MAY_OVERLAP


def _is_expand(step: Step) -> bool:
    return step.op is aten.expand.default


def _last_steps(tensor: FunctionalTensor) -> tuple[Step, ...]:
    """Those after the last view by strides, which is also how an overlapping input is made."""
    last = takewhile(lambda step: not has(step.op, _BY_STRIDES), reversed(steps_to(tensor)))
    return tuple(last)[::-1]


def _start(tensor: FunctionalTensor) -> Tensor:
    """What its last steps start from."""
    view: Tensor = base_of(tensor)
    for step in steps_to(tensor)[: -len(_last_steps(tensor))]:
        view = step.again(view)
    return view


def _is_broadcast(tensor: FunctionalTensor) -> bool:
    return any(map(_is_expand, _last_steps(tensor))) and is_strided(tensor)


def _can_carry_back(tensor: FunctionalTensor) -> bool:
    if 0 in example(tensor.shape) or not steps_still_hold(tensor):
        return False
    with disable_proxy_modes_tracing():
        return not may_overlap(_start(tensor))


def _without_expand(tensor: FunctionalTensor) -> Tensor | None:
    """The same view by other ops, if no `expand` on the way repeats an element."""
    view = _start(tensor)
    for step in _last_steps(tensor):
        expanded = step.again(view)
        if _is_expand(step) and example([expanded.numel()]) != example([view.numel()]):
            return None
        view = view.view(expanded.shape) if _is_expand(step) else expanded
    return view


def _written(old: Tensor, new: Tensor, repeats: list[int]) -> Tensor:
    """Of the copies of each element along these dimensions, one that has changed, if any has."""
    for dim in repeats:
        changed = (new != old) & ((new == new) | (old == old))
        new = new.gather(dim, changed.to(torch.int32).argmax(dim, keepdim=True))
        old = old.narrow(dim, 0, 1)
    return new


def _scatter(tensor: FunctionalTensor, old: Tensor, new: Tensor) -> None:
    base = _start(tensor)
    if not base.dim():
        base.copy_(_written(old, new, [*range(new.dim())]).reshape(()))
        return
    counted = torch.arange(base.numel(), device=base.device).view(base.shape)
    places = torch.empty_like(base, dtype=torch.int64).copy_(counted)
    for step in _last_steps(tensor):
        places = step.again(places)
    repeats = [d for d, stride in enumerate(example(tensor.stride())) if stride == 0]
    for dim in repeats:
        places = places.narrow(dim, 0, 1)
    inner = [math.prod(base.shape[dim + 1 :]) for dim in range(base.dim())]
    index = [places // step % size for step, size in zip(inner, base.shape, strict=True)]
    base.index_put_(tuple(index), _written(old, new, repeats))


def _stand_in(tensor: FunctionalTensor, scatters: list[Scatter]) -> Tensor:
    if (view := _without_expand(tensor)) is not None:
        return view
    new = tensor.clone(memory_format=torch.contiguous_format)
    scatters.append(partial(_scatter, tensor, tensor, new))
    return new


def _redispatch(call: Call) -> Any:
    targets = [tensor for tensor in call.updated if _is_broadcast(tensor)]
    if not targets or named_arguments(call.op, call.args, call.kwargs).get("accumulate"):
        return NotImplemented  # a sum is right for that
    with call.mode:
        targets = list(filter(_can_carry_back, targets))
    return redirected(call, "alias.broadcast", targets, _stand_in)


def install(edit: Edit) -> None:
    edit.register(REDISPATCH, _redispatch)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(row: Tensor) -> Tensor:
        row.expand(4, -1).fill_(7.0)
        return row

    return Demo(fn, [(rand(device, 5),)])
