"""The ways in which the sweep calls an op with one sample."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..harness.core.calls import Call
from ..harness.core.copies import copied
from ..harness.core.layouts import derive, layout_for
from ..harness.core.trees import map_tensors, tensors
from ..harness.op.steps import GRADIENT, Plan

_LAYOUTS = ["permuted", "channels_last", "stepped"]
_STEPS, _MIXED = 7, 2  # for each sample, besides the contiguous one
_KEYWORDS: list[dict[str, Any]] = [
    {"alpha": 2},
    {"beta": 0},
    {"keepdim": True},
    {"dtype": torch.float64},
    {"memory_format": torch.preserve_format},
]
Variant = tuple[str, Callable[..., Any], Call]


def _mixed(call: Call, chance: random.Random) -> tuple[str, Call]:
    names = []

    def relay(tensor: Tensor) -> Tensor:
        layouts = [name for name in (*_LAYOUTS, "broadcast") if layout_for(tensor, name)]
        names.append(chance.choice(layouts or ["contiguous"]))
        return derive(tensor, names[-1])

    call = map_tensors(relay, call)
    return f"arguments {', '.join(names)}", call


def _result(op: Callable[..., Any], call: Call) -> Any:
    """None if the op does not take these arguments."""
    args, kwargs = copied(call)
    try:
        with torch.no_grad():
            return op(*args, **kwargs)
    except Exception:
        return None


def _with_keywords(op: Callable[..., Any], call: Call, step: str) -> Iterator[Variant]:
    args, kwargs = call
    for extra in _KEYWORDS:
        if extra.keys().isdisjoint(kwargs) and _result(op, (args, kwargs | extra)) is not None:
            yield f"{step}, with {next(iter(extra))}=", op, (args, kwargs | extra)
    if isinstance(result := _result(op, call), Tensor) and result.layout == torch.strided:
        # Dynamo traces no other: it breaks the graph for one that is re-laid or has to be resized.
        out = result.new_empty(result.shape)
        yield f"{step}, with out=", op, (args, kwargs | {"out": out})


def variants(op: Callable[..., Any], call: Call, chance: random.Random) -> Iterator[Variant]:
    """Each after its description: one argument re-laid, all of them differently, and keywords."""
    plan = Plan(op, call, _LAYOUTS)
    first, *rest = (step for step in plan.steps if step.argument != GRADIENT)
    steps = [first, *chance.sample(rest, min(len(rest), _STEPS))]
    calls = [(str(step), plan.arguments(step)) for step in steps]
    calls += [_mixed(call, chance) for _ in range(_MIXED * (len(tensors(call)) > 1))]
    yield from ((name, op, each) for name, each in calls)
    if not isinstance(op, torch.nn.Module):
        name, each = chance.choice(calls[1:] or calls)
        yield from _with_keywords(op, each, name)
