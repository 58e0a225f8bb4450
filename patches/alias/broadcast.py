"""A write through `expand` adds up its copies.

The trace carries the write back with the gradient formula of `expand`: the base plus the sum of
all changes. That is wrong for a fill, and for any value that is not finite. Here each element of
the base gets the value that was written to it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from ...base.edit import Edit
from ...base.examples import example
from ...base.layouts import is_strided, may_overlap
from ...base.operators import named_arguments
from .._analysis.traits import Trait, has
from .._analysis.updates import Step, base_of, replayed, steps_still_hold, steps_to
from .._hooks.functionalize import REDISPATCH, Call, Scatter, redirected
from .._hooks.op_rules import OpRule, writes
from .._infra.demo import Demo, rand

aten = torch.ops.aten
_BY_STRIDES = Trait.ADDRESSES_STORAGE | Trait.MAY_OVERLAP  # as an overlapping input is made, too


class _Route(NamedTuple):
    """The view ops from a base to a tensor. Those `around` its last expand only pick elements."""

    base: Tensor
    before: Sequence[Step]
    around: Sequence[Step]
    after: Sequence[Step]

    def start(self) -> Tensor:
        return replayed(self.before, self.base)


def _is_expand(step: Step) -> bool:
    return step.op is aten.expand.default


def _route(tensor: FunctionalTensor) -> _Route | None:
    steps = steps_to(tensor)
    last = max((n for n, step in enumerate(steps) if _is_expand(step)), default=None)
    if last is None or not is_strided(tensor) or any(has(s.op, _BY_STRIDES) for s in steps[last:]):
        return None
    cuts = [n for n, step in enumerate(steps) if has(step.op, _BY_STRIDES | Trait.CONVERTS)]
    first = max((n + 1 for n in cuts if n < last), default=0)
    end = min((n for n in cuts if n > last), default=len(steps))
    return _Route(base_of(tensor), steps[:first], steps[first:end], steps[end:])


def _can_carry_back(tensor: FunctionalTensor, route: _Route) -> bool:
    if 0 in example(tensor.shape) or not steps_still_hold(tensor):
        return False
    with disable_proxy_modes_tracing():
        return not may_overlap(route.start())


def _without_expand(route: _Route) -> Tensor | None:
    """The same view by other ops, if no `expand` on the way repeats an element."""
    view = route.start()
    for step in route.around:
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


def _scatter(route: _Route, old: Tensor, new: Tensor) -> None:
    base = route.start()
    if not base.dim():
        base.copy_(_written(old, new, [*range(new.dim())]).reshape(()))
        return
    counted = torch.arange(base.numel(), device=base.device).view(base.shape)
    places = torch.empty_like(base, dtype=torch.int64).copy_(counted)
    places = replayed(route.around, places)
    repeats = [d for d, stride in enumerate(example(old.stride())) if stride == 0]
    for dim in repeats:
        places = places.narrow(dim, 0, 1)
    inner = [math.prod(base.shape[dim + 1 :]) for dim in range(base.dim())]
    index = [places // step % size for step, size in zip(inner, base.shape, strict=True)]
    base.index_put_(tuple(index), _written(old, new, repeats))


def _stand_in(route: _Route, scatters: list[Scatter]) -> Tensor:
    if (new := _without_expand(route)) is None:
        old = replayed(route.around, route.start())
        new = old.clone(memory_format=torch.contiguous_format)
        scatters.append(partial(_scatter, route, old, new))
    return replayed(route.after, new)


def _redispatch(call: Call) -> Any:
    routes = {id(tensor): route for tensor in call.updated if (route := _route(tensor))}
    if not routes or named_arguments(call.op, call.args, call.kwargs).get("accumulate"):
        return NotImplemented  # a sum is right for that
    with call.mode:
        targets = [x for x in call.updated if id(x) in routes and _can_carry_back(x, routes[id(x)])]
    return redirected(
        call, "alias.broadcast", targets, lambda x, scatters: _stand_in(routes[id(x)], scatters)
    )


def install(edit: Edit) -> None:
    edit.register(REDISPATCH, OpRule(writes, _redispatch))


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(row: Tensor) -> Tensor:
        row.expand(4, -1).fill_(7.0)
        return row

    return Demo(fn, [(rand(device, 5),)])
