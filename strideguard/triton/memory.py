"""Checks each load and store of an interpreted kernel against the tensor that it was aimed at.

A pointer's type goes with it through all arithmetic, so each argument's is tagged with its tensor.
A pointer that was an integer, or that is chosen from two arguments, has no tag and is not checked.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from ..base import lines
from ..base.edit import Edit, Function
from ..base.layouts import is_dense
from ..process import budget
from ..tensors.storage import memory_of, storage_address, storage_bytes
from .launches import Launch, Miss

_TAG = "_strideguard_extent"
_LOADS, _STORES, _UPDATES = "loads from", "stores to", "updates"


class Extent:
    """The addresses of one argument."""

    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        self.name, self._tensor, self.start = name, tensor, storage_address(tensor)
        self.end = self.start + storage_bytes(tensor)
        self.first, self.itemsize = tensor.data_ptr(), tensor.itemsize
        # Up to here from the first element, there is no gap.
        self.is_dense = is_dense(tensor)
        self.solid = self.first + (tensor.nbytes if self.is_dense else 0)
        self.was_read = False
        self.written: Any = None  # of a dense tensor, a flag for each element

    @functools.cached_property
    def bytes(self) -> Any:
        """Those of a dense tensor's elements, where they lie."""
        return memory_of(self._tensor).numpy()[self.first - self.start : self.solid - self.start]

    def note(self, verb: str, addresses: Any) -> None:
        self.was_read |= verb != _STORES
        if verb != _LOADS:
            if self.written is None:
                self.written = np.zeros(self._tensor.numel(), bool)
            self.written[(addresses - self.first) // self.itemsize] = True

    def tag(self, pointer: Any) -> None:
        setattr(pointer.handle.dtype, _TAG, self)

    @functools.cached_property
    def _elements(self) -> Any:
        t = self._tensor
        flags = torch.zeros(
            -((self.start - self.end) // t.itemsize), dtype=torch.bool, device="cpu"
        )
        flags.as_strided(t.shape, t.stride(), t.storage_offset()).fill_(True)
        return flags.numpy()

    def stores(self, addresses: Any) -> Any:
        return (addresses >= self.start) & (addresses < self.end)

    def holds(self, addresses: Any) -> Any:
        found = self.stores(addresses)
        found[found] = self._elements[(addresses[found] - self.start) // self.itemsize]
        return found

    def index_of(self, address: Any) -> int:
        return (int(address) - self.first) // self.itemsize


def extent_of(pointers: Any) -> Extent | None:
    return getattr(pointers.dtype.scalar, _TAG, None)


def width_of(pointers: Any) -> int:
    return max(1, pointers.get_element_ty().primitive_bitwidth // 8)


class Guard:
    def __init__(self, name: str, launch: Launch | None, extents: list[Extent]) -> None:
        self.name, self.launch, self.extents = name, launch, extents
        self.is_plain = True  # each access was of whole elements of a dense argument

    def allowed(self, verb: str, pointers: Any, mask: Any) -> Any:
        """Returns the mask, without the lanes that would leave the tensor's storage."""
        budget.need_time(self.name)
        live = np.broadcast_to(np.asarray(mask.data, bool), pointers.data.shape)
        addresses = pointers.data[live].view(np.int64)
        if not len(addresses):
            return mask
        if (own := extent_of(pointers)) is None:
            self.is_plain = False
            return mask
        if self.launch and own.name not in self.launch.first_access:
            self.launch.first_access[own.name] = lines.here()
        if own.first <= addresses.min() and addresses.max() < own.solid:
            own.note(verb, addresses)
            self.is_plain &= width_of(pointers) == own.itemsize
            return mask
        self.is_plain = False
        # Another argument can be reached by its distance from this one.
        if any(each.holds(addresses).all() for each in (own, *self.extents)):
            return mask
        inside = own.stores(addresses)
        if inside.all() and self.launch and self.launch.may_gather_from(own.name):
            return mask
        self._missed(verb, own, addresses, inside)
        kept = live.copy()
        kept[live] = inside
        return TensorHandle(kept, tl.int1)

    def _missed(self, verb: str, own: Extent, addresses: Any, inside: Any) -> None:
        is_beyond = not inside.all()
        index = own.index_of(addresses[~(inside if is_beyond else own.holds(addresses))][0])
        where = "beyond its memory" if is_beyond else "none of its elements"
        message = f"it {verb} {own.name} {'-' if index < 0 else '+'} {abs(index)}, which is {where}"
        if self.launch:
            miss = Miss(own.name, lines.here(), message, is_beyond)
            self.launch.misses.setdefault((own.name, is_beyond), miss)
        elif is_beyond:  # Inductor's kernels are given windows of buffers, and may read around them
            raise IndexError(f"in {self.name}, {message}")


_guards: list[Guard] = []


@contextmanager
def guarding(name: str, launch: Launch | None, extents: list[Extent]) -> Iterator[Guard]:
    _guards.append(Guard(name, launch, extents))
    try:
        yield _guards[-1]
    finally:
        _guards.pop()


def _allowed(verb: str, pointers: Any, mask: Any) -> Any:
    return _guards[-1].allowed(verb, pointers, mask) if _guards else mask


def _load(original: Function, builder: Any, ptrs: Any, mask: Any, /, *a: Any, **k: Any) -> Any:
    return original(builder, ptrs, _allowed(_LOADS, ptrs, mask), *a, **k)


def _store(
    original: Function, builder: Any, ptrs: Any, value: Any, mask: Any, /, *a: Any, **k: Any
) -> Any:
    return original(builder, ptrs, value, _allowed(_STORES, ptrs, mask), *a, **k)


def _update(
    original: Function, builder: Any, op: Any, ptrs: Any, value: Any, mask: Any, /, *a: Any
) -> Any:
    return original(builder, op, ptrs, value, _allowed(_UPDATES, ptrs, mask), *a)


def _swap(original: Function, builder: Any, ptrs: Any, expected: Any, /, *a: Any) -> Any:
    every = TensorHandle(np.ones(ptrs.data.shape, bool), tl.int1)
    if _allowed(_UPDATES, ptrs, every).data.all():
        return original(builder, ptrs, expected, *a)
    return expected


def _retagged(handle: Any, extent: Extent | None) -> Any:
    handle.dtype = tl.pointer_type(handle.dtype.element_ty)
    setattr(handle.dtype, _TAG, extent)
    return handle


def _cast(original: Function, builder: Any, source: Any, /, *a: Any) -> Any:
    result = original(builder, source, *a)
    return _retagged(result, extent_of(source)) if result.dtype.is_ptr() else result


def _address(original: Function, builder: Any, /, *a: Any) -> Any:
    for guard in _guards[-1:]:
        guard.is_plain = False
    return original(builder, *a)


def _mix(original: Function, builder: Any, /, *handles: Any) -> Any:
    result = original(builder, *handles)
    if result.dtype.is_ptr() and extent_of(handles[-1]) is not extent_of(handles[-2]):
        return _retagged(result, None)
    return result


def install(edit: Edit) -> None:
    edit.wrap(InterpreterBuilder, "create_masked_load", _load)
    edit.wrap(InterpreterBuilder, "create_masked_store", _store)
    edit.wrap(InterpreterBuilder, "create_atomic_rmw", _update)
    edit.wrap(InterpreterBuilder, "create_atomic_cas", _swap)
    edit.wrap(InterpreterBuilder, "create_bitcast", _cast)
    edit.wrap(InterpreterBuilder, "create_ptr_to_int", _address)
    edit.wrap(InterpreterBuilder, "create_select", _mix)
    edit.wrap(InterpreterBuilder, "create_join", _mix)
