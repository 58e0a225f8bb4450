"""Memory that a program has taken with `empty` and not written. No run is held to its values."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from .limits import unusual

_EMPTY = re.compile(r"aten::(new_)?empty(_like|_permuted|_strided)?")
# For floats, which a mask of zeros can still cancel, and for integers, which may serve as indices.
_FILLS = (-0.0, 0), (96.0, 1)


def is_uninitialized(op: Any, result: Any) -> bool:
    return bool(_EMPTY.fullmatch(op._schema.name) and not unusual("", result) and result.numel())


class Uninitialized:
    """Fills that memory in one run, in the first or the second way."""

    def __init__(self, way: int = 0) -> None:
        self._float, self._integer = _FILLS[way]
        self._made: set[StorageWeakRef] = set()

    def call(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        if is_uninitialized(op, result):
            with suppress(NotImplementedError):  # a packed type
                result.fill_(self._float if result.is_floating_point() else self._integer)
                self._made.add(StorageWeakRef(result.untyped_storage()))
        return result

    def taken_from(self, other: Tensor, tensor: Tensor) -> Tensor:
        """Returns the `tensor`, with the values of the `other` where it is still uninitialized."""
        if StorageWeakRef(tensor.untyped_storage()) not in self._made:
            return tensor
        if not tensor.is_floating_point():
            return torch.where(tensor == self._integer, other.to(tensor.dtype), tensor)
        wide = tensor.float() if tensor.itemsize == 1 else tensor  # float8 has few kernels
        is_left = (wide == self._float) & (wide.signbit() == (self._float <= 0))
        return torch.where(is_left, other.to(wide.dtype), wide).to(tensor.dtype)
