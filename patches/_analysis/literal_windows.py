"""The `as_strided` views that export has marked as having literal strides."""

from __future__ import annotations

from torch.fx import Node

from .stride_uses import passes_layout_on
from .traits import Trait, has

LITERAL = "strideguard_literal_strides"  # in meta["custom"], which saving and lowering keep


def is_literal(node: Node) -> bool:
    return has(node.target, Trait.ADDRESSES_STORAGE) and LITERAL in node.meta.get("custom", ())


def inputs_under(window: Node) -> set[Node]:
    """The inputs whose layouts decide what it shows."""
    found = window.all_input_nodes[:1]
    for node in found:
        if passes_layout_on(node):
            found += [each for each in node.all_input_nodes if each not in found]
    return {node for node in found if node.op == "placeholder"}
