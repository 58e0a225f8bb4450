"""Where a tensor's elements lie: in which order, and with which gaps or overlaps."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeGuard

import torch

from .examples import example, is_unbacked
from .overlap import Window


def dense(sizes: Sequence[Any], order: Sequence[int]) -> list[Any]:
    """The strides without gaps whose dimensions lie in `order`, outermost first."""
    strides: list[Any] = [0] * len(sizes)
    step = 1
    for dim in reversed(order):
        strides[dim] = step
        step = step * sizes[dim]
    return strides


def as_reshaped(sizes: Sequence[Any], strides: Sequence[Any], last: Any) -> list[Any]:
    """After a reshape each dimension of size 1 steps over the next. `last` is the source's."""
    result, step = list(strides), last
    for dim, size in reversed(list(enumerate(example(sizes)))):
        result[dim] = step if size == 1 else result[dim]
        step = result[dim] * sizes[dim]
    return result


def order_of(tensor: torch.Tensor) -> list[int]:
    """The dimensions, outermost in memory first."""
    sizes, strides = example(tensor.shape), example(tensor.stride())
    return sorted(range(len(sizes)), key=lambda d: (-strides[d], sizes[d] == 1))


def agree(sizes: Sequence[int], a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether two sets of strides put every element in the same place."""
    return 0 in sizes or all(n == 1 or s == t for n, s, t in zip(sizes, a, b, strict=True))


def lies_in(tensor: torch.Tensor, order: Sequence[int]) -> bool:
    """Whether the tensor is dense, with its dimensions in `order`."""
    sizes = example(tensor.shape)
    return agree(sizes, example(tensor.stride()), dense(sizes, order))


def may_be_negative(length: Any) -> bool:
    """A storage ends at its last element, which for a data-dependent 0 can lie before its start."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return is_unbacked([length]) and not statically_known_true(length >= 0)


def at_least_0(length: Any) -> Any:
    return torch.sym_max(length, 0) if may_be_negative(length) else length


def storage_length(tensor: torch.Tensor) -> Any:
    return at_least_0(tensor.untyped_storage().nbytes() // tensor.itemsize)


def is_slice(tensor: torch.Tensor) -> bool:
    """Whether its storage has other memory before, between or after its elements."""
    offset, count, room = example(
        [tensor.storage_offset(), tensor.numel(), tensor.untyped_storage().nbytes()]
    )
    whole = offset == 0 and is_dense(tensor) and room <= max(count, 1) * tensor.itemsize
    return not whole and not may_overlap(tensor)


def overlaps(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """False if each dimension steps over all of those inside it."""
    reach = 1
    for stride, size in sorted(zip(strides, sizes, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * max(size - 1, 0)
    return False


def may_overlap(tensor: torch.Tensor) -> bool:
    return overlaps(example(tensor.shape), example(tensor.stride()))


def same_layout(a: torch.Tensor, b: torch.Tensor) -> bool:
    sizes = example(a.shape)
    return sizes == example(b.shape) and agree(sizes, example(a.stride()), example(b.stride()))


def is_strided(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def stored(values: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors that have a storage. One of `vmap`, `grad` or `jvp` stands for what it wraps."""
    plain = map(torch.func.debug_unwrap, filter(is_strided, values))
    return [tensor for tensor in plain if torch._C._has_storage(tensor)]


def is_dense(tensor: torch.Tensor) -> bool:
    return lies_in(tensor, order_of(tensor))


def same_place(a: torch.Tensor, b: torch.Tensor) -> bool:
    """The same layout, and the same storage offset."""
    return same_layout(a, b) and example([a.storage_offset()]) == example([b.storage_offset()])


def window_of(tensor: torch.Tensor) -> Window:
    """In bytes, and at the example's sizes."""
    width, numbers = tensor.itemsize, (tensor.storage_offset(), *tensor.stride())
    offset, *strides = (n * width for n in example(numbers))
    return Window(offset, (*example(tensor.shape), width), (*strides, 1))
