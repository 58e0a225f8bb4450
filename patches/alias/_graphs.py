"""Which nodes of a graph lie in the same memory, and copies that part them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from .._hooks import views
from .._hooks.observers import argument, fake_of, set_value
from .._strides.layouts import is_strided

aten = torch.ops.aten
Source = Callable[[Node], Node | None]
_INHERITED = ("stack_trace", "nn_module_stack", "source_fn_stack", "partitioner_tag", "custom")
_NO_READS = (
    aten.sym_size.int,
    aten.sym_stride.int,
    aten.sym_numel.default,
    aten.sym_storage_offset.default,
)


def is_tensor(node: Any) -> bool:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return is_strided(value) and hasattr(value, "fake_mode")


def is_input(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def chain(node: Node, source: Source = views.aliased) -> list[Node]:
    """The node, what it is a view of, and so on to the owner of their memory."""
    found = [node]
    while (parent := source(found[-1])) is not None:
        found.append(parent)
    return found


def owner(node: Node, source: Source = views.aliased) -> Node:
    return chain(node, source)[-1]


def is_read(user: Node) -> bool:
    return user.target not in _NO_READS


def input_writes(graph: Graph) -> list[Node]:
    """The ops, at the end of a functional graph, that give inputs their new values."""
    ops = aten.copy_.default, aten.set_.source_Tensor
    writes = sorted(n for op in ops for n in graph.find_nodes(op="call_function", target=op))
    return [n for n in writes if is_input(argument(n, 0)) and isinstance(n.args[1], Node)]


def copy_of(node: Node, before: Node) -> Node:
    with node.graph.inserting_before(before):
        copy = node.graph.call_function(aten.clone.default, (node,))
    like = before if is_input(node) else node
    copy.meta.update({key: like.meta[key] for key in _INHERITED if key in like.meta})
    value = node.meta["val"]
    set_value(copy, fake_of(value.fake_mode, aten.clone.default, value))
    return copy


def after(node: Node) -> Node:
    """The first node that an op on `node` can be put in front of."""
    found = node.next
    while found.op == "placeholder":
        found = found.next
    return found
