"""The memory under a tensor. Nothing outside this package reaches for a storage itself."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from ..base.borrowed import joined

_WORTH_FREEING, _PEEK = 2**18, 64  # bytes, and elements


def storage_id(tensor: Tensor) -> int:
    """Returns a number that tensors in one storage share, for as long as that lives."""
    return tensor.untyped_storage()._cdata


def in_one_memory(tensors: Iterable[Tensor]) -> list[list[int]]:
    """Returns the ids of each group of storages that overlap, as two from one array can."""
    groups = joined({tensor.untyped_storage() for tensor in tensors})
    return [[storage._cdata for storage in group] for group in groups]


def storage_bytes(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes()


def storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def whole(tensor: Tensor) -> Tensor:
    """Returns all of the tensor's storage, flat and in its dtype."""
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return empty.set_(tensor.untyped_storage())


def placed_in(memory: Tensor, offset: int, size: Sequence[int], stride: Sequence[int]) -> Tensor:
    """Returns a tensor in the storage of `memory` that, to autograd, is no view of it."""
    return memory.new_empty(0).set_(memory.untyped_storage(), offset, size, stride)


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def memory_of(tensor: Tensor) -> Tensor:
    """Returns the bytes of the tensor's whole storage."""
    return _bytes_of(tensor.untyped_storage())


def weak_memory_of(tensor: Tensor) -> Callable[[], Tensor | None]:
    """Returns a function that gives `memory_of(tensor)` while something else keeps that alive."""
    ref = weakref.ref(tensor.untyped_storage())
    return lambda: None if (storage := ref()) is None else _bytes_of(storage)


def saved(tensor: Tensor) -> Callable[[], object]:
    """Copies the tensor's storage, and returns a function that writes the copy back."""
    data = tensor.untyped_storage().clone()
    return lambda: tensor.untyped_storage()[: data.nbytes()].copy_(data)  # `resize_` may grow it


def same_bytes(one: Tensor, other: Tensor) -> bool:
    """Compares two results of `memory_of`. Whole words compare several times as fast."""
    # Memory from another library may start at any address, and a GPU reads only aligned words.
    is_in_words = all(n % 8 == 0 for n in (len(one), one.data_ptr(), other.data_ptr()))
    if len(one) == len(other) > 0 and is_in_words:
        one, other = one.view(torch.int64), other.view(torch.int64)
    return torch.equal(one, other)


def overruns(tensor: Tensor) -> bool:
    """Whether it reaches beyond the end of its storage."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((n - 1) * stride for n, stride in steps)
    return bool(tensor.numel()) and (last + 1) * tensor.itemsize > storage_bytes(tensor)


def _compact(tensor: Tensor) -> Tensor | None:
    """Returns its values in less of the device's memory: on the host, or in a half type that holds
    them exactly, as for autocast's gradients.
    """
    if not tensor.is_cpu:
        return tensor.cpu()
    for dtype in (torch.bfloat16, torch.half) if tensor.dtype == torch.float32 else ():
        if all(torch.equal(part, part.to(dtype).float()) for part in (tensor[:_PEEK], tensor)):
            return tensor.to(dtype)
    return None


@contextmanager
def set_aside(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Frees the memory of the large ones for the block, which must not use them, if it can."""
    kept: list[tuple[Tensor, Tensor]] = []
    try:
        for flat in {
            storage_id(t): whole(t) for t in tensors if t.nbytes >= _WORTH_FREEING
        }.values():
            if flat.untyped_storage().resizable() and (values := _compact(flat)) is not None:
                kept.append((flat, values))
                flat.untyped_storage().resize_(0)
        yield
    finally:
        while kept:
            flat, values = kept.pop()
            flat.untyped_storage().resize_(flat.nbytes)
            flat.copy_(values)
