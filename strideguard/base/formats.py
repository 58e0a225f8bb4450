"""Which memory format a layout suggests to the ops that come after it."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .examples import example
from .layouts import agree, dense

FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def channels_last_order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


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


def in_words(order: Sequence[int]) -> str:
    if list(order) == sorted(order):
        return "contiguous"
    last = list(order) == channels_last_order(len(order))
    return "channels-last" if last else f"in the dimension order {tuple(order)}"
