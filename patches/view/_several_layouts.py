"""Finds where a program can tell that a branch or a loop has been given one layout for several.

In eager the result lies as the branch that ran has left it. What comes after is compiled for one
layout, so no compiled code is right if that counts in the result's memory, or relies on whether a
reshape of it is a view.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from ...base import record
from ...base.layouts import is_strided, stored
from .._analysis.names import is_in_place, name_of
from .._analysis.subgraphs import bodies_of
from .._analysis.traits import Trait, named_has

_SEVERAL = "strideguard_several_layouts"


def mark(node: Node | None = None) -> None:
    """The result of this call, or of the one that Dynamo is tracing, has several in eager."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    call: Any = node or (dynamo and dynamo.get_current_node())
    if call:
        call.meta[_SEVERAL] = True


def is_marked(node: Node) -> bool:
    return _SEVERAL in node.meta


def _values(node: Node) -> list[Tensor]:
    return [*filter(is_strided, tree_leaves(node.meta.get("example_value", node.meta.get("val"))))]


def _storages(node: Node) -> set[int]:
    return {x.untyped_storage()._cdata for x in stored(_values(node))}


def _is_written_across(reshape: Node) -> bool:
    """Whether it or its source is updated, and both are used from then on."""
    source, nodes = reshape.all_input_nodes[0], reshape.graph.nodes
    own = {reshape}
    for node in nodes:
        if _storages(node) & _storages(reshape) and not own.isdisjoint(node.all_input_nodes):
            own.add(node)
    others = {node for node in nodes if _storages(node) & _storages(source)} - own
    writes = (n for n in nodes if n > reshape and is_in_place(n))
    first = next((n for n in writes if n.all_input_nodes[0] in own | others), None)
    return first is not None and all(
        any(user >= first for node in side for user in node.users) for side in (own, others)
    )


def _observer(starts: Iterable[Node]) -> Node | None:
    found = list(starts)
    for node in found:
        for user in node.users:
            name = name_of(user)
            if named_has(name, Trait.ADDRESSES_STORAGE):
                return user
            if named_has(name, Trait.MAYBE_VIEW) and _is_written_across(user):
                return user
            follows = (
                not named_has(name, Trait.MAYBE_VIEW | Trait.IGNORES_LAYOUT)
                and "memory_format" not in user.kwargs
            )
            is_view = _storages(user) & _storages(node)
            if (
                follows
                and user not in found
                and (is_view or any(x.dim() > 1 for x in _values(user)))
            ):
                found.append(user)
    return None


def observed(gm: GraphModule) -> Iterator[tuple[Node, Node]]:
    """Each such call, with an op that can tell: after it, or in a loop's later rounds."""
    for module in gm.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            if is_marked(node):
                starts = [node]
                if name_of(node) != "cond":
                    bodies = bodies_of(node)
                    carries = len(next(arg for arg in node.args if isinstance(arg, (tuple, list))))
                    starts += [
                        n for b in bodies for n in b.graph.find_nodes(op="placeholder")[:carries]
                    ]
                if observer := _observer(starts):
                    yield node, observer


def refusal(call: Node, observer: Node) -> str:
    return (
        f"strideguard: {record.line_of(observer)}: {name_of(observer)} depends on how the result "
        f"of {name_of(call)} at {record.line_of(call)} lies in memory. That differs between its "
        "branches or rounds, and a graph can be right for only one. End each branch, or the "
        "loop's body, in .contiguous(), and start a loop from a contiguous carry."
    )


def refuse_in_export(gm: GraphModule) -> bool:
    for pair in observed(gm) if torch.compiler.is_exporting() else ():
        raise RuntimeError(refusal(*pair))
    return False
