"""Sorts out the differences in values that eager itself is not sure of."""

from __future__ import annotations

from typing import Any

from ..report.report import Fault
from ..tensors.variation import Variation
from . import closeness
from .judge import Judge
from .runs import Key, Run


def _is_uninitialized(key: Key, judge: Judge) -> bool:
    """Two plain runs cannot tell, since they often get the very same memory."""
    one, other = (judge.value(key, Variation(fill=way)) for way in range(2))
    if one is None or other is None:
        return False
    return bool(closeness.difference(other, one, judge.coarsest))


def _size(key: Key, run: Run) -> Any:
    return run.values[key].shape if key in run.values else run.plain.get(key[1])


def _distance(size: Any, eagers: Any) -> int:
    if isinstance(size, int) and isinstance(eagers, int):
        return abs(size - eagers)
    if isinstance(size, tuple) and isinstance(eagers, tuple) and len(size) == len(eagers):
        return sum(map(_distance, size, eagers))
    return int(size not in (None, eagers))


def _size_tips(key: Key, want: Run, got: Run, judge: Judge) -> bool:
    """Whether a rounding moves a size or a count about as far, as after `nonzero`."""
    size = _size(key, want)
    ours = _distance(_size(key, got), size)
    others = (_distance(_size(key, run), size) for run in judge.rounded_otherwise())
    return bool(ours) and any(ours <= closeness.SLACK * other for other in others)


def sure(
    faults: list[Fault], want: Run, got: Run, again: Run, judge: Judge, calls_empty: bool
) -> list[Fault]:
    """The faults that remain. `again` is an eager run with another seed."""
    keys = [(fault.kind, str(fault.argument)) for fault in faults]
    judge.in_doubt = frozenset(keys)

    def is_nondeterministic(key: Key) -> bool:
        if key[0] == "values" and key[1] in want.plain:
            return _size(key, again) != _size(key, want) or _size_tips(key, want, got, judge)
        return key in want.values and bool(
            key not in again.values
            or closeness.difference(again.values[key], want.values[key], judge.coarsest)
            or (calls_empty and _is_uninitialized(key, judge))
            or _size_tips(key, want, got, judge)
        )

    return [fault for fault, key in zip(faults, keys, strict=True) if not is_nondeterministic(key)]
