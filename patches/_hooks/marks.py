"""Copies that are put in a trace only to set its strides right, marked as such."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from .._strides.examples import example
from .._strides.formats import has_format, leads_to_channels_last, looks_channels_last
from .._strides.layouts import dense, lies_in, order_of

KEY = "strideguard_restride"
aten = torch.ops.aten


def _mark(source_position: int) -> None:
    mode = get_proxy_mode()
    node = next(iter(reversed(mode.tracer.graph.nodes)), None) if mode else None
    if node is not None and node.target in (aten.clone.default, aten.copy.default):
        node.meta[KEY] = source_position


def _clone(tensor: torch.Tensor, memory_format: torch.memory_format) -> torch.Tensor:
    copy = aten.clone.default(tensor, memory_format=memory_format)
    _mark(0)
    return copy


def reordered(tensor: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
    """The tensor, dense and with its dimensions in `order`."""
    rank, sizes = tensor.dim(), example(tensor.shape)
    if has_format(tensor, order):
        return tensor
    wanted = dense(sizes, order)
    if looks_channels_last(sizes, wanted):
        return _clone(tensor, torch.channels_last if rank == 4 else torch.channels_last_3d)
    significant = [d for d in order if sizes[d] != 1]
    if significant == sorted(significant) and not leads_to_channels_last(sizes, wanted):
        return _clone(tensor, torch.contiguous_format)
    copy = _clone(aten.permute.default(tensor, list(order)), torch.contiguous_format)
    return aten.permute.default(copy, [list(order).index(d) for d in range(rank)])


def relaid(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """The tensor with the strides of `like`, a tensor of the same trace that may have gaps."""
    if lies_in(like, order_of(like)):
        return reordered(tensor, order_of(like))
    copy = aten.copy.default(like, tensor)
    _mark(1)
    return copy
