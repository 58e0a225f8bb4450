"""A graph in a form that can be pickled. FX's own pickle traces it again, which drops autocast."""

from __future__ import annotations

import functools
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

_KEPT = ("stack_trace", "custom")  # of a node's meta data


class _Name:
    """Of a node or, with a path, of something under `torch.ops`."""

    def __init__(self, *path: str, is_node: bool = False) -> None:
        self.path, self.is_node = path, is_node


def _packed(value: Any) -> Any:
    if isinstance(value, Node):
        return _Name(value.name, is_node=True)
    if isinstance(value, HigherOrderOperator):
        return _Name("higher_order", value.name())
    if isinstance(value, (OpOverload, OpOverloadPacket)):
        return _Name(*str(value).split("."))
    return value


class _Node(NamedTuple):
    op: str
    name: str
    call: Any  # its target, args and kwargs
    meta: dict[str, Any]


class Portable(NamedTuple):
    nodes: list[_Node]
    attributes: dict[str, Any]

    @classmethod
    def of(cls, gm: GraphModule) -> Portable:
        nodes, attributes = [], {}
        for node in gm.graph.nodes:
            call = map_aggregate((node.target, node.args, node.kwargs), _packed)
            meta = {key: node.meta[key] for key in _KEPT if key in node.meta}
            nodes.append(_Node(node.op, node.name, call, meta))
            if node.op == "get_attr":
                value = attrgetter(node.target)(gm)
                attributes[node.target] = cls.of(value) if isinstance(value, GraphModule) else value
        return cls(nodes, attributes)

    def opened(self) -> GraphModule:
        """Returns the graph, without its fake values."""
        graph = Graph()
        made: dict[str, Node] = {}

        def unpacked(value: Any) -> Any:
            if not isinstance(value, _Name):
                return value
            if value.is_node:
                return made[value.path[0]]
            return functools.reduce(getattr, value.path, torch.ops)

        for op, name, call, meta in self.nodes:
            target, args, kwargs = map_aggregate(call, unpacked)
            made[name] = graph.create_node(op, target, args, kwargs, name)
            made[name].meta.update(meta)
        attributes = {
            name: value.opened() if isinstance(value, Portable) else value
            for name, value in self.attributes.items()
        }
        return GraphModule(attributes, graph)
