"""A tensor's sizes, strides and offset, as a plain value."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from ..base.formats import channels_last_order
from ..base.layouts import agree, dense


@dataclass(frozen=True)
class Layout:
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        return cls(tuple(tensor.shape), tuple(tensor.stride()), int(tensor.storage_offset()))

    @classmethod
    def from_dict(cls, data: dict[str, Any] | None) -> Layout | None:
        return data and cls(tuple(data["size"]), tuple(data["stride"]), data["offset"])  # type: ignore[return-value]

    def agrees_with(self, other: Layout) -> bool:
        return self.size == other.size and agree(self.size, self.stride, other.stride)

    def in_words(self) -> str:
        size, rank = self.size, len(self.size)
        dims = [d for d in range(rank) if size[d] > 1 and self.stride[d]]
        order = sorted(dims, key=lambda d: -self.stride[d])
        if order == dims:
            words = "row-major"
        elif rank > 2 and order == [d for d in channels_last_order(rank) if d in dims]:
            words = "channels-last"
        elif order == dims[::-1]:
            words = "column-major"
        else:
            words = f"dimensions {', '.join(map(str, order))} from the outside in"
        tight = dense(size, order)
        if any(self.stride[d] < tight[d] for d in dims):
            return f"{words}, overlapping"
        if any(n > 1 and not s for n, s in zip(size, self.stride, strict=True)):
            return f"{words}, broadcast"
        if any(self.stride[d] > tight[d] for d in dims):
            return f"{words}, with gaps"
        return "contiguous" if order == dims else words

    def __str__(self) -> str:
        offset = f", offset {self.offset}" if self.offset else ""
        return f"size {self.size}, strides {self.stride}{offset}: {self.in_words()}"
