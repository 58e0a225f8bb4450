"""A graph's inputs and its writes to them, and copies that part two nodes."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from ...base.layouts import is_strided
from .._analysis.stride_uses import argument, fake_of, set_value
from .._analysis.traits import Trait, has

aten = torch.ops.aten
_INHERITED = ("stack_trace", "nn_module_stack", "source_fn_stack", "partitioner_tag", "custom")


def is_tensor(node: Any) -> bool:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return is_strided(value) and hasattr(value, "fake_mode")


def is_input(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def is_read(user: Node) -> bool:
    return not has(user.target, Trait.READS_NO_ELEMENTS)


def input_writes(graph: Graph) -> list[Node]:
    """The ops, at the end of a functional graph, that give inputs their new values."""
    ops = aten.copy_.default, aten.set_.source_Tensor
    writes = sorted(n for op in ops for n in graph.find_nodes(op="call_function", target=op))
    return [n for n in writes if is_input(argument(n, 0)) and isinstance(n.args[1], Node)]


def updated_outside(graph: Graph) -> list[Node]:
    """The inputs that AOTAutograd updates itself, between forward and backward."""
    outputs = tree_leaves(graph.output_node().meta.get("desc", ()))
    written = {each.mutated_input for each in outputs if hasattr(each, "mutated_input")}
    inputs = graph.find_nodes(op="placeholder") if written else ()
    return [node for node in inputs if node.meta.get("desc") in written]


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
