"""The guard on how a graph's inputs share memory. It runs at every call."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...base.overlap import Window, meet

storage_of = torch._C._storage_address  # type: ignore[attr-defined]


class Base(NamedTuple):
    """What AOTAutograd passes in place of inputs that overlap."""

    offset: Any
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]

    @property
    def is_symbolic(self) -> bool:
        return not all(isinstance(n, int) for n in (self.offset, *self.sizes, *self.strides))


def base_of(tensors: Sequence[Tensor]) -> Base:
    base = next((t._base for t in tensors if t._base is not None), None)
    if base is None:
        return Base(0, (tensors[0].untyped_storage().nbytes() // tensors[0].itemsize,), (1,))
    return Base(base.storage_offset(), tuple(base.shape), base.stride())


def _window(tensor: Tensor) -> Window:
    return Window(int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())


def groups_in(tensors: Sequence[Tensor]) -> list[list[int]]:
    """The positions of the tensors in each storage that has several."""
    found = collections.defaultdict(list)
    for n, tensor in enumerate(tensors):
        found[storage_of(tensor)].append(n)
    return [group for group in found.values() if len(group) > 1]


def overlapping(tensors: Sequence[Tensor], group: list[int]) -> Iterator[tuple[int, int]]:
    """The pairs in one storage that have an element in common."""
    earlier: list[tuple[int, int, Window]] = []
    for window, n in sorted((_window(tensors[n]), n) for n in group):
        earlier = [each for each in earlier if each[0] >= window.offset]
        for _, m, other in earlier:
            if meet(other._replace(offset=0), window._replace(offset=window.offset - other.offset)):
                yield m, n
        steps = zip(window.sizes, window.strides, strict=True)
        earlier.append((window.offset + sum((size - 1) * s for size, s in steps), n, window))


@dataclass
class Sharing:
    """Each input is named by its position."""

    written: set[int]
    together: list[list[int]]  # those that overlapped when the graph was compiled
    merged: list[tuple[list[int], Base | None]]  # and of these, those that it reads from their base
    accepted: Any = None  # the last places: the layers of a cache are often slices of one pool

    def holds(self, *tensors: Tensor) -> bool:
        for group, base in self.merged:
            members = [tensors[n] for n in group]
            if len({*map(storage_of, members)}) > 1 or base not in (None, base_of(members)):
                return False
        places = [(tensor.data_ptr(), tensor.shape, tensor.stride()) for tensor in tensors]
        if places != self.accepted:
            pairs = (pair for group in groups_in(tensors) for pair in overlapping(tensors, group))
            if any(self._is_new({*pair}) for pair in pairs):
                return False
            self.accepted = places
        return True

    def _is_new(self, pair: set[int]) -> bool:
        return bool(pair & self.written) and not any(pair <= {*each} for each in self.together)
