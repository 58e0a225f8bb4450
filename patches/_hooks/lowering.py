"""Pins a node to eager's strides as it is lowered, because something will look at them.

Pinning the producer costs no copy while its layout is still open, and every view of it, and
every write through one, then falls where it does in eager.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._inductor import ir
from torch._inductor.graph import GraphLowering
from torch.fx import Node

from .._infra.edit import Edit, Function
from .._strides.layouts import is_strided
from . import traced
from .force import force, need_forcing

# Given a node and one of its users: does that user depend on the node's strides?
Observes = Callable[[Node, Node], bool]


def observed(node: Node, observes: Observes) -> bool:
    """Whether the node's strides are seen, directly or, if it is a base, through a view."""
    if traced.source(node) is None:
        return any(observes(view, user) for view, user in traced.readers(node))
    return any(observes(node, user) for user in node.users)


def lower_pinned(
    run_node: Function, graph: Any, node: Node, like: Any, allow_padding: bool = False
) -> Any:
    """Lower the node with torch's `run_node`, and give the result the strides of `like`."""
    if not is_strided(like):
        return run_node(graph, node)
    graph.nodes_prefer_channels_last.discard(node)
    if not allow_padding:
        node.meta["dislike_padding"] = True
    result = run_node(graph, node)
    if not isinstance(result, ir.TensorBox) or len(result.get_size()) != like.dim():
        return result
    pinned = force(result, like.stride(), allow_padding)
    if pinned is not result:
        graph.register_users_of(pinned)
    return pinned


def need_pinning(edit: Edit) -> None:
    need_forcing(edit)
    edit.need(GraphLowering, "register_users_of", "find_nodes_prefer_channels_last")


def pin_for(edit: Edit, observes: Observes, layout: Callable[[Node], Any] = traced.value) -> None:
    """Pin every node whose strides `observes` says are seen."""

    def run_node(original: Function, self: Any, n: Node) -> Any:
        if observed(n, observes):
            return lower_pinned(original, self, n, layout(n))
        return original(self, n)

    need_pinning(edit)
    edit.wrap(GraphLowering, "run_node", run_node)
