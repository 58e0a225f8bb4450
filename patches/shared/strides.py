"""Arithmetic on strides that may be symbolic. Nothing here adds a guard."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeGuard

import torch

from . import compat

# Stands in for an unbacked size where only the order of strides matters.
LARGE = 8192


def is_unbacked(values: Iterable[Any]) -> bool:
    """Whether any of these ints depends on the data."""
    return any(isinstance(v, torch.SymInt) and v.node.hint is None for v in values)


def has_unbacked(tensor: torch.Tensor) -> bool:
    return is_unbacked((*tensor.shape, *tensor.stride()))


def evaluate(expr: Any, shape_env: Any, guess: int = LARGE) -> int:
    """A sympy expression at the example's sizes, with `guess` for each unbacked symbol."""
    if isinstance(expr, int):
        return expr
    known = compat.backed_hints(shape_env)
    expr = shape_env.replace(expr)
    value = expr.subs({symbol: known.get(symbol, guess) for symbol in expr.free_symbols})
    return bool(value) if value.is_Boolean else int(value)


def example(values: Iterable[Any], guess: int = LARGE) -> list[int]:
    """Ints and SymInts as plain ints: see `evaluate`."""

    def one(value: Any) -> int:
        if not isinstance(value, torch.SymInt):
            return value
        node = value.node
        return evaluate(node.expr, node.shape_env, guess) if node.hint is None else node.hint

    return [one(value) for value in values]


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


def channels_last_order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def agree(sizes: Sequence[int], a: Sequence[int], b: Sequence[int]) -> bool:
    """Whether two sets of strides put every element in the same place."""
    return 0 in sizes or all(n == 1 or s == t for n, s, t in zip(sizes, a, b, strict=True))


def lies_in(tensor: torch.Tensor, order: Sequence[int]) -> bool:
    """Whether the tensor is dense, with its dimensions in `order`."""
    sizes = example(tensor.shape)
    return agree(sizes, example(tensor.stride()), dense(sizes, order))


def looks_channels_last(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """What `suggest_memory_format` says. It also reads the strides of dimensions of size 1."""
    return torch._prims_common.are_strides_like_channels_last_or_false(sizes, strides)


def suggests_channels_last(tensor: torch.Tensor) -> bool:
    return looks_channels_last(example(tensor.shape), example(tensor.stride()))


def leads_to_channels_last(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    """As `looks_channels_last`, but a 3-d tensor counts as the image that 1-d ops make of it."""
    if len(sizes) == 3:
        sizes, strides = (
            [*sizes[:2], 1, sizes[2]],
            [*strides[:2], sizes[2] * strides[2], strides[2]],
        )
    return looks_channels_last(sizes, strides)


def passes_on_channels_last(tensor: torch.Tensor) -> bool:
    return leads_to_channels_last(example(tensor.shape), example(tensor.stride()))


def has_format(tensor: torch.Tensor, order: Sequence[int]) -> bool:
    """Whether it lies in `order`, and would also lead a later op to that order's memory format.

    An image with one channel lies in both formats' orders, but suggests only one of them.
    """
    sizes, strides = example(tensor.shape), example(tensor.stride())
    wanted = dense(sizes, order)
    return strides == wanted or (
        agree(sizes, strides, wanted)
        and leads_to_channels_last(sizes, strides) == leads_to_channels_last(sizes, wanted)
    )


def is_slice(tensor: torch.Tensor) -> bool:
    """Whether it has an offset or gaps, and so other memory around its elements."""
    whole = example([tensor.storage_offset()]) == [0] and lies_in(tensor, order_of(tensor))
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
