"""Updates an input that is a slice where it lies, if something has to see its layout afterwards.

A traced graph writes to its inputs only at its end. Until then the new value is a tensor of its
own, and to give that a slice's strides and offset takes memory the size of the whole buffer.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch._functorch._aot_autograd import graph_compile
from torch.fx import Graph, Node

from ...base import record
from ...base.edit import Edit, Function
from ...base.layouts import is_slice, is_strided
from .._analysis.aliases import NOW
from .._analysis.stride_uses import argument, root
from .._analysis.traits import Trait, has
from . import copies

aten = torch.ops.aten


def last_write(node: Node) -> Node | None:
    """The `copy_` that ends the update of the input slice which `node` is a new value of."""
    first = root(node)
    value = first.meta.get("val")
    if first is node or first.op != "placeholder" or not (is_strided(value) and is_slice(value)):
        return None
    writes = [u for u in first.users if u.target is aten.copy_.default and u.args[0] is first]
    return max(writes, default=None)


def _reads(view: Node, user: Node) -> bool:
    if user.target in (aten.copy.default, aten.copy_.default):
        return user.args[1] is view
    return not has(user.target, Trait.READS_NO_ELEMENTS)


def _is_free(node: Node, write: Node) -> bool:
    """Whether the input's memory can hold the node's value for as long as that is read."""
    old = NOW.readers(argument(write, 0), until=write)
    if node > write or any(user > node and _reads(view, user) for view, user in old):
        return False
    if write.args[1] is node:
        return True
    return all(user < write for _, user in NOW.readers(node))


def write_early(graph: Graph, nodes: Iterable[Node]) -> list[Node]:
    """Of these copies, each of its second argument, those that are now made into the input."""
    done = []
    for node, write in [(node, last_write(node)) for node in nodes]:
        if write is None or write._erased or not _is_free(node, write):
            continue
        node.target, node.args = aten.copy_.default, (write.args[0], node.args[1])
        node.kwargs, node.meta["val"] = {}, argument(write, 0).meta["val"]
        done.append(node)
        if write.args[1] is node:
            write.replace_all_uses_with(node)
            graph.erase_node(write)
    return done


def _keeps_surroundings(node: Node) -> bool:
    """Whether it is a marked copy, with no write of the program's between it and its input."""
    if node.target is not aten.as_strided_scatter.default:
        return copies.is_marked(node)
    old = argument(node, 0)
    return copies.is_marked(node) and (old.op == "placeholder" or _keeps_surroundings(old))


def _inference_graph(original: Function, *args: Any, **kwargs: Any) -> Any:
    """For other backends, once AOTAutograd has checked the graph. `removal` serves Inductor."""
    before, copies.thread.in_inference = copies.thread.in_inference, True
    try:
        result = original(*args, **kwargs)
    finally:
        copies.thread.in_inference = before
    if not record.thread.in_inductor:
        gm = result[0]
        kept = filter(_keeps_surroundings, gm.graph.nodes)
        if in_place := write_early(gm.graph, kept):
            gm.recompile()
        copies.close(gm, in_place)
    return result


def install(edit: Edit) -> None:
    edit.wrap(graph_compile, "aot_dispatch_base_graph", _inference_graph)
