"""The guard on how a graph's inputs share memory. It runs at every call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._strides.overlap import Window, meet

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


def overlap(a: Tensor, b: Tensor) -> bool:
    """Of two tensors in one storage."""
    first = Window(0, tuple(a.shape), a.stride())
    return meet(
        first, Window(int(b.storage_offset() - a.storage_offset()), tuple(b.shape), b.stride())
    )


class Sharing(NamedTuple):
    """Each input is named by its position."""

    written: list[int]
    together: list[list[int]]  # those that overlapped when the graph was compiled
    merged: list[tuple[list[int], Base | None]]  # and of these, those that it reads from their base

    def holds(self, *tensors: Tensor) -> bool:
        storages = [*map(storage_of, tensors)]
        for group, base in self.merged:
            if len({storages[n] for n in group}) > 1:
                return False
            if base is not None and base != base_of([tensors[n] for n in group]):
                return False
        return not any(
            overlap(tensors[n], tensors[m])
            for n in self.written
            for m, storage in enumerate(storages)
            if storage == storages[n] and m != n
            if not any(n in group and m in group for group in self.together)
        )
