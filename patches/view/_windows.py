"""Finds the windows that `as_strided` and its kin cut from a node's memory."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node, map_arg

from .._hooks import traced
from .._hooks.force import end_of

aten = torch.ops.aten
READ, COPY = aten.as_strided.default, aten.as_strided_copy.default
SCATTER = aten.as_strided_scatter.default
WINDOWS = (READ, COPY, SCATTER, aten.resize.default, aten.resize_as.default)


def windows_on(base: Node) -> list[Node]:
    if traced.source(base) is not None:
        return []
    pairs = traced.readers(base)
    return [user for view, user in pairs if user.target in WINDOWS and user.args[0] is view]


def seen_by(window: Node, node: Node) -> Tensor:
    """The layout of `node` that the window's numbers were written for."""
    added_by_a_pass = window.target is READ and not traced.was_traced_as_view(window)
    return node.meta["val"] if added_by_a_pass else traced.value(node)


def reach(base: Node, whole: Tensor) -> Any:
    """The end, in the storage, of the base and of all windows on it and on its later values."""
    ends = [end_of(whole.shape, whole.stride(), whole.storage_offset())]
    for window in windows_on(base):
        seen = traced.value(window)
        if window.target is SCATTER:
            sizes, strides, *rest = map_arg(window.args[2:], lambda node: node.meta["val"])
            offset = rest[0] if rest and rest[0] is not None else seen.storage_offset()
            ends += [end_of(sizes, strides, offset), reach(window, seen)]
        elif window.target is READ:
            ends.append(end_of(seen.shape, seen.stride(), seen.storage_offset()))
    return sympy.Max(*ends)
