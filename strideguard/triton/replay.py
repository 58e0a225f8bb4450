"""Repeats the stores of an earlier launch that had the same arguments and read the same bytes.

In most layouts of a sweep the library makes its arguments contiguous, and then launches what it has
launched before. Interpreting that again would be nearly all of the sweep's time.
"""

from __future__ import annotations

import collections
import hashlib
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl

from ..tensors.layout import Layout
from .launches import Launch
from .memory import Extent

_MOST_BYTES = 2**27
_PLAIN = (type(None), bool, int, float, str, tl.dtype)


class _Stored(NamedTuple):
    where: np.ndarray  # a flag for each element
    data: np.ndarray


class _Effects(NamedTuple):
    read: dict[int, bytes]  # the digest of each argument that was loaded from, by its position
    stored: dict[int, _Stored]
    launch: Launch

    @property
    def size(self) -> int:
        return 1000 + sum(where.nbytes + data.nbytes for where, data in self.stored.values())


class _Known(collections.OrderedDict[Hashable, list[_Effects]]):
    """By all that is the same in such launches; the longest unused first."""

    size = 0


_known = _Known()


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, Layout(tuple(value.shape), value.stride())
    if isinstance(value, _PLAIN):
        return type(value), repr(value)
    raise TypeError


class Replay:
    """For one launch, before it runs. It keeps only those that stay within dense tensors."""

    def __init__(
        self, fn: Any, grid: list[int], arguments: dict[str, Any], extents: list[Extent]
    ) -> None:
        self._extents, self._key = extents, None
        if all(extent.is_dense for extent in extents):
            overlaps = [
                (n, m, a.first - b.first)
                for n, a in enumerate(extents)
                for m, b in enumerate(extents[:n])
                if a.first < b.solid and b.first < a.solid
            ]
            try:
                self._key = fn, *grid, *map(_describe, arguments.values()), *overlaps
            except TypeError:
                return
            self._digests = [hashlib.sha1(extent.bytes).digest() for extent in extents]

    def repeat(self) -> Launch | None:
        """Returns the earlier launch, if there is one, once its stores have been made."""
        for effects in _known.get(self._key, ()):
            if all(self._digests[n] == digest for n, digest in effects.read.items()):
                for n, (where, data) in effects.stored.items():
                    self._extents[n].bytes.reshape(len(where), -1)[where] = data
                _known.move_to_end(self._key)
                return effects.launch
        return None

    def keep(self, launch: Launch) -> None:
        """Remembers the launch after it has run."""
        if self._key is None:
            return
        read = {n: self._digests[n] for n, e in enumerate(self._extents) if e.was_read}
        stored = {
            n: _Stored(e.written, e.bytes.reshape(len(e.written), -1)[e.written])
            for n, e in enumerate(self._extents)
            if e.written is not None
        }
        _known.setdefault(self._key, []).append(effects := _Effects(read, stored, launch))
        _known.size += effects.size
        while _known.size > _MOST_BYTES:
            _known.size -= sum(each.size for each in _known.popitem(last=False)[1])
