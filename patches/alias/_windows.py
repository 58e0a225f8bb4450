"""Which inputs of Dynamo's graph are seen through an `as_strided` view that leaves them."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.fx import Node

from ...base.examples import has_unbacked, is_unbacked
from ...base.layouts import is_dense, window_of
from ...base.overlap import lies_within
from .._hooks.dynamo import Captured, values_of
from ._sharing import storage_of


def stays_in(view: Tensor, given: Tensor) -> bool:
    """With symbolic sizes, True comes with the guards that keep it so."""
    if not lies_within(window_of(view), window_of(given)):
        return False
    start = view.storage_offset() * view.itemsize - given.storage_offset() * given.itemsize
    if not (view._has_symbolic_sizes_strides or given._has_symbolic_sizes_strides):
        return True
    if not is_dense(given) or has_unbacked(view) or has_unbacked(given) or is_unbacked([start]):
        return False
    last = sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
    end = start + (last + 1) * view.itemsize
    return bool(start >= 0) and bool(end <= given.numel() * given.itemsize)


def _input_under(node: Node) -> Node | None:
    """The input that a node is a view of."""
    storages = set(map(storage_of, values_of(node)))
    while node.op != "placeholder":
        sources = (n for n in node.all_input_nodes if storages & set(map(storage_of, values_of(n))))
        if (source := next(sources, None)) is None:
            return None
        node = source
    return node


def windows_on_inputs(graph: Captured) -> list[tuple[Tensor, Any]]:
    """Each `as_strided` view of an input, with that input's fake."""
    windows = (node for name, node in graph.calls if name.partition(".")[0] == "as_strided")
    pairs = ((values_of(node), _input_under(node)) for node in windows)
    return [(views[0], values_of(given)[0]) for views, given in pairs if views and given]
