"""An in-place foreach op whose tensors overlap, as a tied weight does, loses updates.

Eager takes them in turn, and the trace computes all from their old values. Here such a call is
made a tensor at a time.
"""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor

from ...base import record
from ...base.edit import Edit
from ...base.layouts import is_strided, window_of
from ...base.overlap import meeting
from .._analysis.updates import base_of
from .._hooks.functionalize import REDISPATCH, Call
from .._infra.demo import Demo, rand


def _depend(users: list[tuple[int, Tensor]], written: set[int]) -> bool:
    """Of one base's views, each with its turn. With symbolic sizes, any two may meet."""
    if len({turn for turn, _ in users}) < 2 or not any(id(x) in written for _, x in users):
        return False
    if any(x._has_symbolic_sizes_strides for _, x in users):
        return True
    pairs = ((users[n], users[m]) for n, m in meeting([window_of(x) for _, x in users]))
    return any(a != b and written & {id(x), id(y)} for (a, x), (b, y) in pairs)


def _redispatch(call: Call) -> Any:
    if len(call.updated) < 2 or not call.op._opname.startswith("_foreach_"):
        return NotImplemented
    lists = [each for each in call.args if isinstance(each, (list, tuple))]
    by_base = collections.defaultdict(list)
    for turn, x in (pair for each in lists for pair in enumerate(each)):
        if isinstance(x, FunctionalTensor) and is_strided(x):
            by_base[id(base_of(x))].append((turn, x))
    written = set(map(id, call.updated))
    if not any(_depend(users, written) for users in by_base.values()):
        return NotImplemented
    record.note_traced("alias.foreach", call.op, "takes its overlapping tensors in turn")
    with call.mode:
        for n in range(len(call.updated)):
            args = (x[n : n + 1] if isinstance(x, (list, tuple)) else x for x in call.args)
            call.op(*args, **call.kwargs)
    return None


def install(edit: Edit) -> None:
    edit.register(REDISPATCH, _redispatch)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(weight: Tensor, steps: Tensor) -> Tensor:
        torch._foreach_add_([weight, weight], list(steps))
        return weight * 2

    return Demo(fn, [(rand(device, 4), rand(device, 2, 4))])
