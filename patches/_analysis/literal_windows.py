"""The `as_strided` views that export has marked as having literal strides, or a literal offset."""

from __future__ import annotations

from collections.abc import Iterator

from torch.fx import Graph, Node

from .stride_uses import passes_layout_on
from .subgraphs import bodies_of, operands_of
from .traits import Trait, has

# In meta["custom"], which saving and lowering keep.
LITERAL = "strideguard_literal_strides"
LITERAL_OFFSET = "strideguard_literal_offset"  # which counts from the start of an input's storage


def is_literal(node: Node, mark: str = LITERAL) -> bool:
    return has(node.target, Trait.ADDRESSES_STORAGE) and mark in node.meta.get("custom", ())


class Windows:
    """The `as_strided` views of a graph and of its subgraphs, and what they are cut from."""

    def __init__(self, graph: Graph) -> None:
        self._operands: dict[Node, Node] = {}  # for each input of a subgraph
        self.nodes = [n for n in self._walk(graph) if has(n.target, Trait.ADDRESSES_STORAGE)]

    def _walk(self, graph: Graph) -> Iterator[Node]:
        yield from graph.nodes
        for call in (user for name in graph.find_nodes(op="get_attr") for user in name.users):
            self._operands.update(operands_of(call))
            for body in bodies_of(call):
                yield from self._walk(body.graph)

    def _arguments(self, node: Node) -> list[Node]:
        return [self._operands[node]] if node in self._operands else node.all_input_nodes

    def inputs_under(self, window: Node) -> set[Node]:
        """The inputs whose layouts decide what it shows."""
        found = window.all_input_nodes[:1]
        for node in found:
            if passes_layout_on(node):
                found += [each for each in self._arguments(node) if each not in found]
        return {node for node in found if node.op == "placeholder" and node not in self._operands}

    def first_arguments(self, window: Node) -> list[Node]:
        """Its first argument, that one's, and so on to an input or a factory."""
        found = window.all_input_nodes[:1]
        for node in found:
            found += self._arguments(node)[:1]
        return found
