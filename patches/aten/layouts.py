"""The few rules by which ATen's kernels lay out their results.

A rule is given the op's tensor arguments and one result, and returns the order of that result's
dimensions in memory, outermost first, or None where it has nothing to say.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..shared.strides import (
    agree,
    channels_last_order,
    dense,
    example,
    is_unbacked,
    lies_in,
    order_of,
)

Rule = Callable[[Sequence[Tensor], Tensor], Sequence[int] | None]


def contiguous(inputs: Sequence[Tensor], result: Tensor) -> Sequence[int]:
    return range(result.dim())


def contiguous_without_grad(inputs: Sequence[Tensor], result: Tensor) -> Sequence[int] | None:
    return None if result.requires_grad else range(result.dim())


def counted_outermost(inputs: Sequence[Tensor], result: Tensor) -> Sequence[int]:
    """The dimension whose size depends on the data is outermost."""
    return sorted(range(result.dim()), key=lambda dim: not is_unbacked([result.size(dim)]))


def suggests_channels_last(tensor: Tensor) -> bool:
    sizes, strides = example(tensor.shape), example(tensor.stride())
    return torch._prims_common.are_strides_like_channels_last_or_false(sizes, strides)


def suggested(position: int) -> Rule:
    """Channels-last if that argument looks channels-last, and contiguous otherwise."""

    def rule(inputs: Sequence[Tensor], result: Tensor) -> Sequence[int]:
        model = inputs[position]
        last = model.dim() == result.dim() and suggests_channels_last(model)
        return channels_last_order(result.dim()) if last else range(result.dim())

    return rule


def dense_or_suggested(position: int) -> Rule:
    """As `suggested`, but an argument that is contiguous counts as contiguous."""

    def rule(inputs: Sequence[Tensor], result: Tensor) -> Sequence[int] | None:
        model = inputs[position]
        if lies_in(model, range(model.dim())):
            return range(result.dim())
        if model.dim() in (4, 5) and lies_in(model, channels_last_order(model.dim())):
            return channels_last_order(result.dim()) if model.dim() == result.dim() else None
        return suggested(position)(inputs, result)

    return rule


class ByArguments(NamedTuple):
    """For an op whose layout also depends on arguments that are no tensors."""

    order: Callable[..., Sequence[int]]  # takes the op's arguments


def rolled(tensor: Tensor, shifts: Sequence[Any], dims: Sequence[int] = ()) -> Sequence[int]:
    """Each roll joins two slices, and is channels-last if both of them look so."""
    sizes, strides = example(tensor.shape), example(tensor.stride())
    order: Sequence[int] = range(len(sizes))
    for shift, dim in zip(example(shifts), dims, strict=False):
        head, last = shift % max(sizes[dim], 1), True
        for length in (head, sizes[dim] - head):
            part = list(sizes)
            part[dim] = length
            last &= torch._prims_common.are_strides_like_channels_last_or_false(part, strides)
        order = channels_last_order(len(sizes)) if last else range(len(sizes))
        strides = dense(sizes, order)
    return order


def _belongs_outside(a: int, b: int, sizes: list[int], operands: list[list[int]]) -> bool | None:
    """Whether dimension `a` lies outside `b`, by the first operand that can tell."""
    for strides in operands:
        if strides[a] and strides[b] and (strides[a] != strides[b] or sizes[a] > sizes[b]):
            return strides[a] >= strides[b]
    return None


def _iteration_order(sizes: list[int], layouts: list[tuple[list[int], list[int]]]) -> Sequence[int]:
    """How TensorIterator orders the dimensions of operands with these sizes and strides."""
    rank = len(sizes)
    if all(shape == sizes for shape, _ in layouts):
        for order in [range(rank), *([channels_last_order(rank)] if rank == 4 else [])]:
            if all(agree(sizes, strides, dense(sizes, order)) for _, strides in layouts):
                return order
    operands = []
    for shape, strides in layouts:
        lead = rank - len(shape)
        own = zip(shape, strides, sizes[lead:], strict=True)
        operands.append([0] * lead + [stride if n == full else 0 for n, stride, full in own])
    inward = list(reversed(range(rank)))  # innermost first
    for start in range(1, rank):
        moving = start
        for other in reversed(range(start)):
            outside = _belongs_outside(inward[other], inward[moving], sizes, operands)
            if outside is False:
                break
            if outside:
                inward[other], inward[moving] = inward[moving], inward[other]
                moving = other
    return inward[::-1]


def follows(*positions: int, copied: int | None = None) -> Rule:
    """As TensorIterator lays out a result of these arguments, or of all: the first one leads.

    The argument at `copied` reaches it as a contiguous temporary.
    """

    def rule(inputs: Sequence[Tensor], result: Tensor) -> Sequence[int] | None:
        chosen = [inputs[p] for p in positions if p < len(inputs)] or inputs
        if any(tensor.dim() > result.dim() for tensor in chosen):
            return None
        layouts = [(example(t.shape), example(t.stride())) for t in chosen]
        if copied is not None:
            shape = layouts[copied][0]
            layouts[copied] = shape, dense(shape, range(len(shape)))
        return _iteration_order(example(result.shape), layouts)

    return rule


def elementwise_strides(
    inputs: Sequence[Tensor], result: Tensor, with_scalar: bool
) -> Sequence[Any]:
    """TensorIterator's very strides, those of dimensions of size 1 too."""
    sizes = example(result.shape)
    layouts = [(example(t.shape), example(t.stride())) for t in inputs] + [([], [])] * with_scalar
    first = inputs[0]
    standard = lies_in(first, range(first.dim())) or (
        first.dim() == 4 and lies_in(first, channels_last_order(4))
    )
    alike = all(layout == (sizes, layouts[0][1]) for layout in layouts)
    if alike and not standard and lies_in(first, order_of(first)):
        return first.stride()
    return dense(result.shape, _iteration_order(sizes, layouts))
