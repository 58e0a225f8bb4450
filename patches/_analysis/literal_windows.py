"""The `as_strided` views that export has marked as having literal strides."""

from __future__ import annotations

import torch
from torch.fx import Node

from .traits import Trait, has

LITERAL = "strideguard_literal_strides"  # in meta["custom"], which saving and lowering keep


def is_literal(node: Node) -> bool:
    return has(node.target, Trait.ADDRESSES_STORAGE) and LITERAL in node.meta.get("custom", ())


def _passes_layout_on(node: Node) -> bool:
    is_fixed = node.kwargs.get("memory_format") not in (None, torch.preserve_format)
    is_fixed |= node.target is torch.ops.aten.contiguous.default
    return not (is_fixed or has(node.target, Trait.IGNORES_LAYOUT))


def inputs_under(window: Node) -> set[Node]:
    """The inputs whose layouts decide what it shows."""
    found = window.all_input_nodes[:1]
    for node in found:
        if _passes_layout_on(node):
            found += [each for each in node.all_input_nodes if each not in found]
    return {node for node in found if node.op == "placeholder"}
