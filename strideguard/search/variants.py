"""The ways in which the sweep calls an op with one sample."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..process.errors import log_discarded
from ..replay.op_plan import GRADIENT, Plan
from ..tensors.calls import Call
from ..tensors.copies import copied
from ..tensors.derived import derive, layout_for
from ..tensors.trees import map_tensors, tensors

_LAYOUTS = ["permuted", "channels_last", "stepped"]
_STEPS, _MIXED = 7, 2  # for each sample, besides the contiguous one
_KEYWORDS: list[dict[str, Any]] = [
    {"alpha": 2},
    {"beta": 0},
    {"keepdim": True},
    {"dtype": torch.float64},
    {"memory_format": torch.preserve_format},
]


class Variant(NamedTuple):
    description: str
    op: Callable[..., Any]
    call: Call


def _mixed(call: Call, rng: random.Random) -> tuple[str, Call]:
    names = []

    def relay(tensor: Tensor) -> Tensor:
        layouts = [name for name in (*_LAYOUTS, "broadcast") if layout_for(tensor, name)]
        names.append(rng.choice(layouts or ["contiguous"]))
        return derive(tensor, names[-1])

    call = map_tensors(relay, call)
    return f"arguments {', '.join(names)}", call


def _result(op: Callable[..., Any], call: Call) -> Any:
    """None if the op does not take these arguments."""
    args, kwargs = copied(call)
    try:
        with torch.no_grad():
            return op(*args, **kwargs)
    except Exception as error:
        log_discarded(error, f"{op}, which does not take these arguments")
        return None


def _with_keywords(op: Callable[..., Any], call: Call, step: str) -> Iterator[Variant]:
    args, kwargs = call
    for extra in _KEYWORDS:
        if extra.keys().isdisjoint(kwargs) and _result(op, (args, kwargs | extra)) is not None:
            yield Variant(f"{step}, with {next(iter(extra))}=", op, (args, kwargs | extra))
    if isinstance(result := _result(op, call), Tensor) and result.layout == torch.strided:
        # Dynamo traces no other: it breaks the graph for one that is re-laid or has to be resized.
        out = result.new_empty(result.shape)
        yield Variant(f"{step}, with out=", op, (args, kwargs | {"out": out}))


def variants(op: Callable[..., Any], call: Call, rng: random.Random) -> Iterator[Variant]:
    """Yields the call with one argument re-laid, all of them differently, and keywords."""
    plan = Plan(op, call, _LAYOUTS)
    first, *rest = (step for step in plan.steps if step.argument != GRADIENT)
    steps = [first, *rng.sample(rest, min(len(rest), _STEPS))]
    calls = [(str(step), plan.arguments(step)) for step in steps]
    calls += [_mixed(call, rng) for _ in range(_MIXED if len(tensors(call)) > 1 else 0)]
    yield from (Variant(name, op, each) for name, each in calls)
    if not isinstance(op, torch.nn.Module):
        name, each = rng.choice(calls[1:] or calls)
        yield from _with_keywords(op, each, name)
