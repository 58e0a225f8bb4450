"""Splits a graph around some of its nodes."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from torch.fx import GraphModule
from torch.fx.passes.split_module import split_module

from .captured import copy_of
from .unrolled import unrolled


def split_around(
    gm: GraphModule, names: Collection[str], wrap: Callable[[GraphModule], Callable[..., Any]]
) -> tuple[GraphModule, int]:
    """Returns a graph that runs the named nodes as they are, and each stretch of others wrapped.

    It comes with the number of those stretches.
    """
    graph = copy_of(gm.graph)
    piece, pieces = 0, {}  # the odd ones hold the named nodes
    for node in graph.nodes:
        node.meta = {}
        piece += (node.name in names) != piece % 2 and node.op.startswith("call")
        pieces[node] = piece
    whole = GraphModule(gm, graph)
    split = split_module(whole, whole, pieces.__getitem__, keep_original_order=True)
    count = 0
    for node in split.graph.find_nodes(op="call_module"):
        part = getattr(split, node.target)
        is_named = int(node.target.rpartition("_")[2]) % 2
        count += not is_named
        delattr(split, node.target)
        setattr(split, node.target, unrolled(part) if is_named else wrap(part))
    return split, count
