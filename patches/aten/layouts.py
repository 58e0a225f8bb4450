"""The few rules by which ATen's kernels lay out their results.

A rule is given the op's tensor arguments and one result, and returns the order of that result's
dimensions in memory, outermost first, or None where it has nothing to say.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..shared.strides import channels_last_order, example, lies_in, order_of

Rule = Callable[[Sequence[Tensor], Tensor], Sequence[int] | None]


def contiguous(inputs: Sequence[Tensor], result: Tensor) -> Sequence[int]:
    return range(result.dim())


def _suggests_channels_last(tensor: Tensor) -> bool:
    sizes, strides = example(tensor.shape), example(tensor.stride())
    return torch._prims_common.are_strides_like_channels_last_or_false(sizes, strides)


def suggested(position: int) -> Rule:
    """Channels-last if that argument looks channels-last, and contiguous otherwise."""

    def rule(inputs: Sequence[Tensor], result: Tensor) -> Sequence[int]:
        model = inputs[position]
        last = model.dim() == result.dim() and _suggests_channels_last(model)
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


def _belongs_outside(a: int, b: int, sizes: list[int], operands: list[list[int]]) -> bool | None:
    """Whether dimension `a` lies outside `b`, by the first operand that can tell."""
    for strides in operands:
        if strides[a] and strides[b] and (strides[a] != strides[b] or sizes[a] > sizes[b]):
            return strides[a] >= strides[b]
    return None


def follows(*positions: int) -> Rule:
    """As TensorIterator lays out a result of these arguments, or of all: the first one leads."""

    def rule(inputs: Sequence[Tensor], result: Tensor) -> Sequence[int] | None:
        rank, sizes = result.dim(), example(result.shape)
        chosen = [inputs[p] for p in positions if p < len(inputs)] or inputs
        if any(tensor.dim() > rank for tensor in chosen):
            return None
        if all(example(tensor.shape) == sizes for tensor in chosen):
            formats = [range(rank), *([channels_last_order(rank)] if rank == 4 else [])]
            for order in (*formats, order_of(chosen[0])):
                if all(lies_in(tensor, order) for tensor in chosen):
                    return order
        operands = []
        for tensor in chosen:
            lead = rank - tensor.dim()
            own = zip(example(tensor.shape), example(tensor.stride()), sizes[lead:], strict=True)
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

    return rule
