"""Tells the calls whose layouts, offsets or overlaps are new to a graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..tensors.storage import storage_id

MOST = 8  # different values of each aspect


def _overlaps(tensors: list[Tensor]) -> Hashable:
    """Returns for each tensor, the first one with the same storage, and how far it lies
    from that.
    """
    storages = list(map(storage_id, tensors))
    if len(set(storages)) == len(storages):
        return ()
    first = {storage: n for n, storage in reversed(list(enumerate(storages)))}
    offsets = [tensor.storage_offset() for tensor in tensors]
    return tuple((first[s], offsets[n] - offsets[first[s]]) for n, s in enumerate(storages))


class _Aspect(NamedTuple):
    name: str
    of: Callable[[Sequence[Any]], Hashable]
    seen: set[Hashable]


class Novelty:
    """It runs on every call, so it looks only at what Dynamo's guards leave open."""

    def __init__(self, moving: list[int], dynamic: list[int]) -> None:
        """Takes the positions of the inputs that are no parameters, and of those with symbolic
        sizes.
        """
        aspects: dict[str, Callable[[Sequence[Any]], Hashable]] = {}
        if dynamic:
            aspects["sizes and strides"] = lambda a: tuple(
                [(a[n].shape, a[n].stride()) for n in dynamic]
            )
        if moving:
            aspects["offsets"] = lambda a: tuple([a[n].storage_offset() for n in moving])
        if len(moving) > 1:
            aspects["overlaps"] = lambda a: _overlaps([a[n] for n in moving])
        self._open = [_Aspect(name, of, set()) for name, of in aspects.items()]

    def is_new(self, args: Sequence[Any], note: Callable[[str], None]) -> bool:
        new = False
        for name, aspect, seen in self._open:
            if (value := aspect(args)) in seen:
                continue
            if len(seen) < MOST:
                seen.add(value)
                new = True
            else:
                self._open = [each for each in self._open if each.name != name]
                note(f"calls with other {name} than its first {MOST}")
        return new
