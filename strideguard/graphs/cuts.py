"""Cuts a graph down to what one of its nodes needs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ..tensors.calls import Call
from ..tensors.copies import Copier, copied
from .captured import copy_of, is_mode_switch, value_of

_GROWTH = 4  # from one cut to the next


def ancestry(node: Node) -> list[Node]:
    """Returns the node and all that it is computed from, in the graph's order."""
    found = {node}
    for candidate in reversed(node.graph.nodes):
        if candidate in found:
            found.update(candidate.all_input_nodes)
    return [candidate for candidate in node.graph.nodes if candidate in found]


def without_unused_inputs(gm: GraphModule, calls: list[Call]) -> tuple[GraphModule, list[Call]]:
    graph = copy_of(gm.graph)
    inputs = graph.find_nodes(op="placeholder")
    used = [n for n, node in enumerate(inputs) if node.users]
    for node in inputs:
        if not node.users:
            graph.erase_node(node)
    return GraphModule(gm, graph), [(tuple(args[n] for n in used), {}) for args, _ in calls]


def _eager_values(gm: GraphModule, call: Call, wanted: list[Node]) -> tuple[Any, ...]:
    """Returns copies of the nodes' results, as they are when computed."""
    found = {}

    class Run(torch.fx.Interpreter):
        def run_node(self, n: Node) -> Any:
            result = super().run_node(n)
            if n in wanted:
                found[n] = Copier()(result) if isinstance(result, Tensor) else result
            return result

    Run(gm).run(*copied(call[0]))
    return tuple(_as_a_leaf(found[node]) for node in wanted)


def _as_a_leaf(value: Any) -> Any:
    needs_grad = isinstance(value, Tensor) and not value.is_leaf
    return value.detach().requires_grad_() if needs_grad else value


def _nearest(last: Node, count: int) -> set[Node]:
    """Returns so many of the ops before `last`, with what they take that is no tensor."""
    kept = set([node for node in ancestry(last) if node.op.startswith("call")][-count:])
    for node in reversed(last.graph.nodes):
        is_tensor = isinstance(value_of(node), Tensor)
        if node.op != "placeholder" and not is_tensor and not kept.isdisjoint(node.users):
            kept.add(node)
    return kept


def on_its_own(
    gm: GraphModule, name: str, calls: list[Call]
) -> Iterator[tuple[GraphModule, list[Call]]]:
    """Yields graphs of the named node and ever more of its ancestors, with eager's inputs."""
    last = next(node for node in gm.graph.nodes if node.name == name)
    count, total = 1, sum(node.op.startswith("call") for node in ancestry(last))
    while count < total * _GROWTH:
        kept = _nearest(last, count)
        inputs = [n for n in gm.graph.nodes if n not in kept and not kept.isdisjoint(n.users)]
        graph = Graph()
        copies = {node: graph.placeholder(node.name) for node in inputs}
        for node in gm.graph.nodes:
            if node in kept or is_mode_switch(node):
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output((copies[last],))
        yield GraphModule(gm, graph), [(_eager_values(gm, call, inputs), {}) for call in calls]
        count *= _GROWTH
