"""Of the calls that return a view in eager and a copy in the trace, those where that shows."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import takewhile

import torch
from torch.fx import Graph, Interpreter, Node
from torch.utils._pytree import tree_leaves

from .._analysis.names import is_in_place
from .._hooks.dynamo import written_by
from ._sharing import storages_of

Kind = Callable[[Node], bool]


def storages_in(nodes: Iterable[Node]) -> set[int]:
    """In Dynamo's graph or an exported one."""
    return storages_of(tree_leaves([n.meta.get("example_value", n.meta.get("val")) for n in nodes]))


def _updated_by(node: Node) -> set[int]:
    """An exported graph has ATen's ops, and none of Dynamo's marks."""
    if isinstance(node.target, torch._ops.OpOverload) and is_in_place(node):
        return storages_in(node.all_input_nodes[:1])
    return storages_of(written_by(node))


def _is_last_use(call: Node, eagers: Mapping[int, int]) -> bool:
    """Whether the graph has made the call's argument, and from here on has only the result."""

    def memory(node: Node) -> set[int]:
        return {eagers.get(each, each) for each in storages_in([node])}

    own = memory(call)
    earlier = takewhile(lambda node: node is not call, call.graph.nodes)
    return not any(
        not node.op.startswith("call") or any(user > call for user in node.users)
        for node in earlier
        if own & memory(node)
    )


def that_show(graph: Graph, is_view: Kind, held: Iterable[int] = ()) -> Iterator[Node]:
    """A later write shows it, or the caller's having both. `held` are the caller's storages."""
    views = list(filter(is_view, graph.nodes))
    eagers: dict[int, int] = {}  # for each copy, the storage that eager has in its place
    for node in views:
        for source in storages_in(node.all_input_nodes[:1]):
            eagers |= dict.fromkeys(storages_in([node]), eagers.get(source, source))
    counts = collections.Counter(eagers.get(each, each) for each in held)
    shown = {storage for storage, count in counts.items() if count > 1}
    for node in reversed(list(graph.nodes)) if views else ():
        own = storages_in([node]) if is_view(node) else set()
        if any(eagers.get(each) in shown for each in own) and not _is_last_use(node, eagers):
            yield node
        shown.update(eagers.get(each, each) for each in _updated_by(node))


def shows_in_export(interpreter: Interpreter, node: Node, is_view: Kind) -> bool:
    if "val" not in node.meta or not is_view(node):
        return False
    found = vars(interpreter).setdefault("_strideguard_shown", {})  # once for the graph
    if is_view not in found:
        found[is_view] = set(that_show(node.graph, is_view))
    return node in found[is_view]
