"""A graph that, run in eager, rounds its half types about as fused code does.

How far its results are from eager's tells rounding from a fault. So does a run in float32, but
where half types have hardware of their own, that takes many times as long.

Arithmetic between products is done on float32 values, which are kept beside the half ones. Every
other op gets the dtypes that it has in eager, so products keep their kernels and random ops their
numbers.
"""

from __future__ import annotations

import re

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.fx import Graph, GraphModule, Node, map_arg

from ..tensors.perturb import PRODUCT, is_half, perturb_product
from ..tensors.trees import tensors
from .captured import is_written, may_write_unseen, name_of, value_of

_ARITHMETIC = re.compile(
    r"(Tensor\.)?(add|sub|mul|(true)?div|neg|pow|square|r?sqrt|exp|log|sin|cos|tanh|erf|sigmoid"
    r"|(re|ge|si|e|leaky_re)lu|softplus|mish|hardswish|where|float|sum|mean|(log_)?softmax"
    r"|(layer|group|rms)_norm)"
)
_EXACT = (F.relu, torch.relu, "relu")  # of a half value, whose float32 form would only take memory


def _dropout(half: torch.dtype, input: Tensor, p: float) -> Tensor:
    """Drops from a float32 value.

    The mask is drawn in the half type, since a GPU's depends on the dtype.
    """
    return (input * F.dropout(torch.ones_like(input, dtype=half), p).ne(0)).div_(1 - p)


def _share_dropped(node: Node) -> float:
    """Returns the share that it drops, which is 0 unless it is a dropout that makes a new tensor:
    an idle one returns its input.
    """
    if node.target is not F.dropout or not node.args:
        return 0
    given = dict(zip(("p", "training", "inplace"), node.args[1:], strict=False)) | node.kwargs
    p, is_on = given.get("p", 0.5), given.get("training", True) is True
    return p if is_on and isinstance(p, float) and p < 1 and not given.get("inplace") else 0


def _may_write(node: Node) -> bool:
    """Whether it may write to any value at all: what the trace says of shared memory is the very
    thing in doubt.
    """
    is_unseen = may_write_unseen(node) or isinstance(node.target, HigherOrderOperator)
    return is_unseen or any(is_written(value_of(each)) for each in node.all_input_nodes)


def _can_be_float32(node: Node) -> bool:
    value = value_of(node)
    return (
        bool(_share_dropped(node) or _ARITHMETIC.fullmatch(name_of(node)))
        and any(is_half(value_of(each)) for each in node.all_input_nodes)
        and isinstance(value, Tensor)
        and (is_half(value) or value.dtype == torch.float32)
        and not _may_write(node)
    )


def fused(gm: GraphModule, seed: int = 0) -> GraphModule | None:
    """Returns the graph that rounds so, or None for a graph without a product in a half type.

    `seed` is that of the perturbation.
    """
    bodies = {
        name: body
        for name, child in gm.named_children()
        if isinstance(child, GraphModule) and (body := fused(child, seed))
    }
    calls = [node for node in gm.graph.nodes if node.op.startswith("call")]
    products = {
        node
        for node in calls
        if PRODUCT.fullmatch(name_of(node)) and any(map(is_half, tensors(value_of(node))))
    }
    if not (products or bodies):
        return None
    graph = Graph()
    float32: dict[Node, Node] = {}
    copies: dict[Node, Node] = {}

    def wide(node: Node) -> Node:
        if node in float32:
            return float32[node]
        copy = copies[node]
        return graph.call_method("float", (copy,)) if is_half(value_of(node)) else copy

    for node in gm.graph.nodes:
        is_exact = node.target in _EXACT and float32.keys().isdisjoint(node.all_input_nodes)
        if node.op.startswith("call") and _can_be_float32(node) and not is_exact:
            args, kwargs = map_arg((node.args, node.kwargs), wide)
            if p := _share_dropped(node):
                float32[node] = graph.call_function(_dropout, (value_of(node).dtype, args[0], p))
            else:
                float32[node] = graph.create_node(node.op, node.target, args, kwargs)
            copies[node] = graph.call_method("to", (float32[node], value_of(node).dtype))
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if _may_write(node):
                float32.clear()
        if node in products:
            graph.call_function(
                perturb_product, (seed, copies[node], *copies[node].all_input_nodes)
            )
    for node in graph.find_nodes(op="call_method"):
        if node.target == "to" and not node.users:
            graph.erase_node(node)
    copy = GraphModule(gm, graph)
    for name, body in bodies.items():
        setattr(copy, name, body)
    return copy
