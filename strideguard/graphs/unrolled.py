"""A graph with its control flow and regions as plain Python.

In eager, torch traces their bodies for backward, with the very strides that are in doubt, and runs
them where no dispatch mode sees them.
"""

from __future__ import annotations

from typing import Any

from torch._ops import HigherOrderOperator
from torch.fx import Graph, GraphModule


def _cond(pred: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    return (if_true if pred else if_false)(*operands)


def _while_loop(goes_on: Any, body: Any, carried: Any, others: Any) -> Any:
    while goes_on(*carried, *others):
        carried = body(*carried, *others)
    return tuple(carried)


def _region(body: Any, identifier: Any, *operands: Any) -> Any:
    return body(*operands)


_PLAIN = {"cond": _cond, "while_loop": _while_loop, "invoke_subgraph": _region}


def unrolled(gm: GraphModule) -> GraphModule:
    """Returns a plain copy, or the graph itself, if it has no subgraph."""
    bodies = {name: each for name, each in gm.named_children() if isinstance(each, GraphModule)}
    if not bodies:
        return gm
    graph = Graph()
    graph.output(graph.graph_copy(gm.graph, {}))
    for node in graph.nodes:
        if isinstance(node.target, HigherOrderOperator) and not node.kwargs:
            node.target = _PLAIN.get(node.target.name(), node.target)
    plain = GraphModule(gm, graph)
    for name, body in bodies.items():
        setattr(plain, name, unrolled(body))
    return plain
