"""How TensorIterator, which runs ATen's elementwise ops, lays out a result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...base.examples import example
from ...base.formats import channels_last_order
from ...base.layouts import agree, dense, lies_in, order_of

Operand = tuple[list[int], list[int]]  # sizes and strides


def _as_operand(tensor: Tensor, common: torch.dtype | None) -> Operand:
    """On a CPU, an operand of another type than the common one is cast, which compacts it."""
    sizes, strides = operand = example(tensor.shape), example(tensor.stride())
    is_cast = common and tensor.dtype not in (common, torch.bool) and tensor.device.type == "cpu"
    if is_cast and not lies_in(tensor, order_of(tensor)):
        strides = dense(sizes, iteration_order(sizes, [operand]))
    return sizes, strides


def operands_of(inputs: Sequence[Tensor], result: Tensor, with_scalar: bool) -> list[Operand]:
    """A number counts as an operand without dimensions."""
    is_common = (
        result.is_complex() if any(map(Tensor.is_complex, inputs)) else result.is_floating_point()
    )
    common = result.dtype if is_common else None
    return [_as_operand(tensor, common) for tensor in inputs] + [([], [])] * with_scalar


def broadcast(operand: Operand, sizes: list[int]) -> list[int]:
    """The operand's strides at these sizes."""
    shape, strides = operand
    lead = len(sizes) - len(shape)
    own = zip(shape, strides, sizes[lead:], strict=True)
    return [0] * lead + [stride if n == full else 0 for n, stride, full in own]


def _belongs_outside(a: int, b: int, sizes: list[int], operands: list[list[int]]) -> bool | None:
    """Whether dimension `a` lies outside `b`, by the first operand that can tell."""
    for strides in operands:
        if strides[a] and strides[b] and (strides[a] != strides[b] or sizes[a] > sizes[b]):
            return strides[a] >= strides[b]
    return None


def iteration_order(sizes: list[int], layouts: list[Operand]) -> Sequence[int]:
    """How TensorIterator orders the dimensions of operands with these sizes and strides."""
    rank = len(sizes)
    if all(shape == sizes for shape, _ in layouts):
        for order in [range(rank), *([channels_last_order(rank)] if rank == 4 else [])]:
            if all(agree(sizes, strides, dense(sizes, order)) for _, strides in layouts):
                return order
    operands = [broadcast(layout, sizes) for layout in layouts]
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


def elementwise_strides(
    inputs: Sequence[Tensor], result: Tensor, with_scalar: bool
) -> Sequence[Any]:
    """TensorIterator's very strides, those of dimensions of size 1 too."""
    sizes = example(result.shape)
    layouts = operands_of(inputs, result, with_scalar)
    first = inputs[0]
    standard = lies_in(first, range(first.dim())) or (
        first.dim() == 4 and lies_in(first, channels_last_order(4))
    )
    alike = all(layout == (sizes, layouts[0][1]) for layout in layouts)
    if alike and not standard and lies_in(first, order_of(first)):
        return first.stride()
    return dense(result.shape, iteration_order(sizes, layouts))
