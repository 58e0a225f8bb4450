"""Which nodes of a graph share memory, by their ops' schemas."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator

import torch
from torch.fx import Node


def aliased(node: Node) -> Node | None:
    """The argument that this node is a view or an in-place result of."""
    first = node.args[0] if node.op == "call_function" and node.args else None
    if not isinstance(first, Node):
        return None
    if node.target is operator.getitem:  # one piece of a split or an unbind
        return (
            first if isinstance(first.meta.get("val"), (list, tuple)) and aliased(first) else None
        )
    if node.target is torch.ops.aten._unsafe_view.default:
        return first
    if not isinstance(node.target, torch._ops.OpOverload):
        return None
    schema = node.target._schema
    if not schema.returns or not schema.returns[0].alias_info or not schema.arguments[0].alias_info:
        return None
    return first


def readers(
    node: Node, source: Callable[[Node], Node | None] = aliased
) -> Iterator[tuple[Node, Node]]:
    """Each (view, user) pair, for the node itself and every view of it."""
    views = [node]
    while views:
        view = views.pop()
        for user in view.users:
            yield view, user
            if source(user) is view:
                views.append(user)
