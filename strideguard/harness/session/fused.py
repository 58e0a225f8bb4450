"""A graph that, run in eager, rounds its half types about as fused code does.

How far its results are from eager's tells rounding from a fault. So does a run in float32, but
where half types have hardware of their own, that takes many times as long.

Arithmetic between products is done in float32, on twins of the values. Every other op gets the
dtypes that it has in eager, so products keep their kernels and random ops their numbers.
"""

from __future__ import annotations

import re

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from ..compiled.graphs import is_written, name_of, value_of
from ..core.nudges import PRODUCT, is_half, nudge, storages
from ..core.trees import tensors

_ARITHMETIC = re.compile(
    r"(Tensor\.)?(add|sub|mul|(true)?div|neg|pow|square|r?sqrt|exp|log|sin|cos|tanh|erf|sigmoid"
    r"|(re|ge|si|e|leaky_re)lu|softplus|mish|hardswish|where|float|sum|mean|(log_)?softmax"
    r"|(layer|group|rms)_norm)"
)


def _dropout(
    half: torch.dtype, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """The mask is drawn in the half type, since a GPU's depends on the dtype."""
    kept = F.dropout(torch.ones_like(input, dtype=half), p, training).ne(0)
    return (input * kept).div_(1 - p if p < 1 else 1)


def _can_have_a_twin(node: Node) -> bool:
    """A twin would not see a write to the value, and could not be a view."""
    value, operands = value_of(node), list(map(value_of, node.all_input_nodes))
    return (
        bool(node.target is F.dropout or _ARITHMETIC.fullmatch(name_of(node)))
        and any(map(is_half, operands))
        and isinstance(value, Tensor)
        and (is_half(value) or value.dtype == torch.float32)
        and not is_written(value)
        and storages(value).isdisjoint(storages(operands))
    )


def fused(gm: GraphModule, seed: int = 0) -> GraphModule | None:
    """None for a graph without a product in a half type. `seed` is that of the nudges."""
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
    graph, arithmetic = Graph(), set(filter(_can_have_a_twin, calls))
    twins: dict[Node, Node] = {}
    copies: dict[Node, Node] = {}

    def wide(node: Node) -> Node:
        if node in twins or not is_half(value_of(node)):
            return twins.get(node) or copies[node]
        return graph.call_method("float", (copies[node],))

    for node in gm.graph.nodes:
        if node not in arithmetic:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        else:
            args, kwargs = map_arg((node.args, node.kwargs), wide)
            if node.target is F.dropout:
                twins[node] = graph.call_function(_dropout, (value_of(node).dtype, *args), kwargs)
            else:
                twins[node] = graph.create_node(node.op, node.target, args, kwargs)
            if not arithmetic.issuperset(node.users):
                copies[node] = graph.call_method("to", (twins[node], value_of(node).dtype))
        if node in products:
            graph.call_function(nudge, (seed, copies[node], *copies[node].all_input_nodes))
    copy = GraphModule(gm, graph)
    for name, body in bodies.items():
        setattr(copy, name, body)
    return copy
