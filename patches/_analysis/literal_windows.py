"""The `as_strided` views that export has marked as having literal strides, or a literal offset."""

from __future__ import annotations

from torch.fx import Node

from .stride_uses import passes_layout_on
from .traits import Trait, has

# In meta["custom"], which saving and lowering keep.
LITERAL = "strideguard_literal_strides"
LITERAL_OFFSET = "strideguard_literal_offset"  # which counts from the start of an input's storage


def is_literal(node: Node, mark: str = LITERAL) -> bool:
    return has(node.target, Trait.ADDRESSES_STORAGE) and mark in node.meta.get("custom", ())


def inputs_under(window: Node) -> set[Node]:
    """The inputs whose layouts decide what it shows."""
    found = window.all_input_nodes[:1]
    for node in found:
        if passes_layout_on(node):
            found += [each for each in node.all_input_nodes if each not in found]
    return {node for node in found if node.op == "placeholder"}


def first_arguments(node: Node) -> list[Node]:
    """The node, its first argument, that one's, and so on to an input or a factory."""
    found = [node]
    for each in found:
        found += each.all_input_nodes[:1]
    return found
