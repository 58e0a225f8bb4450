"""In which storage a node of a graph lives, and who else does.

`NOW` answers for the graph as it stands, and `traced.EAGER` for the program before Inductor's
passes. They differ only in what they take for a node's source.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.fx import Node


class Aliases(NamedTuple):
    source: Callable[[Node], Node | None]  # what a node is a view or an in-place result of

    def chain(self, node: Node) -> list[Node]:
        """The node, its source, and so on to their base."""
        found = [node]
        while (parent := self.source(found[-1])) is not None:
            found.append(parent)
        return found

    def base(self, node: Node) -> Node:
        """The node that owns this one's memory."""
        return self.chain(node)[-1]

    def of(self, node: Node, until: Node | None = None) -> list[Node]:
        """The node and its later aliases, but for `until` and what comes of that."""
        found = [node]
        for each in found:
            for user in each.users:
                results = (
                    user.users if _updates_its_bases(user) or _updates_a_list(user) else [user]
                )
                found += [n for n in results if n is not until and self.source(n) is each]
        return found

    def readers(self, node: Node, until: Node | None = None) -> Iterator[tuple[Node, Node]]:
        """Each (alias, user) pair."""
        return ((alias, user) for alias in self.of(node, until) for user in alias.users)

    def is_returned(self, node: Node) -> bool:
        """Whether it, or a later alias, is a result of the graph."""
        return any(user.op == "output" for _, user in self.readers(node))


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "")


def _updates_its_bases(call: Node) -> bool:
    """Whether it stands for a custom op that the reinplace pass has been over."""
    return "only_clone_these_tensors" in call.meta and _name(call) == "auto_functionalized_v2"


def _updates_a_list(call: Node) -> bool:
    """Whether it is a foreach op that the reinplace pass has made in place, with its results."""
    name = _name(call).partition(".")[0]
    return name.startswith("_foreach_") and name.endswith("_")


def _source_of_piece(call: Node, piece: Any) -> Node | None:
    if _updates_a_list(call):
        updated: Any = call.args[0]
        return updated[piece]
    if _updates_its_bases(call):
        bases: Any = call.kwargs["_all_bases"]
        n = piece - len(call.meta["val"]) + len(bases)
        return bases[n] if n >= 0 and n not in call.meta["only_clone_these_tensors"] else None
    is_split = isinstance(call.meta.get("val"), (list, tuple)) and _source(call)
    return call if is_split else None


@functools.cache
def _returns_its_first(op: OpOverload) -> bool:
    schema = op._schema
    by_schema = schema.returns and schema.returns[0].alias_info and schema.arguments[0].alias_info
    return bool(by_schema) or op is torch.ops.aten._unsafe_view.default


def _source(node: Node) -> Node | None:
    first = node.args[0] if node.op == "call_function" and node.args else None
    if not isinstance(first, Node):
        return None
    if node.target is operator.getitem:
        return _source_of_piece(first, node.args[1])
    if not isinstance(node.target, OpOverload):
        return first if _name(node) == "_inplace_generalized_scatter" else None
    return first if _returns_its_first(node.target) else None


NOW = Aliases(_source)
