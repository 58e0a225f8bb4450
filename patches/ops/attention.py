"""Attention with other permutes than the usual ones, or another softmax, gives wrong numbers.

Inductor's patterns for attention match any `permute`, and a softmax along any dimension, but the
fused kernel that they put in stands for particular ones. Here a match must have those.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch._inductor.pattern_matcher import ReplacementPatternEntry
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from ...base import record
from ...base.edit import Edit, Function
from .._analysis.stride_uses import argument
from .._infra.demo import Demo, rand

aten = torch.ops.aten
_OPERANDS = ("query", "key", "value")


def _as_multiplied(node: Node, among: Container[Node], is_key: bool) -> list[int] | None:
    """Where its last dimensions are, counted from the end, when it reaches a matmul."""
    order = list(range(-8, 0))
    while user := min((each for each in node.users if each in among), default=None):
        if user.target is aten.permute.default:
            rank = len(dims := argument(user, 1))
            order[-rank:] = [order[dim % rank - rank] for dim in dims]
        elif user.target is aten.bmm.default:
            return order
        elif "_scaled_dot_product" in str(user.target):
            return [*order[:-2], order[-1], order[-2]] if is_key else order
        node = user
    return None


def _is_misread(entry: Any, match: Any) -> bool:
    new = match.replacement_graph.graph
    operands = tree_leaves(entry.normalize_args(*match.args, **match.kwargs))
    stand_ins = dict(zip(map(id, operands), new.find_nodes(op="placeholder"), strict=False))
    twice = len({id(match.kwargs[name]) for name in _OPERANDS}) < len(_OPERANDS)
    for name in () if twice else _OPERANDS:
        written = _as_multiplied(match.kwargs[name], match.nodes, name == "key")
        fused = _as_multiplied(stand_ins[id(match.kwargs[name])], set(new.nodes), name == "key")
        if None not in (written, fused) and written != fused:
            return True
    return any(
        [dim % node.meta["val"].dim() for dim in node.args[1]] != [node.meta["val"].dim() - 1]
        for node in match.nodes
        if node.target is aten.amax.default and "val" in node.meta
    )


def _apply(original: Function, self: Any, match: Any, graph: Graph, node: Node) -> None:
    if all(name in match.kwargs for name in _OPERANDS) and _is_misread(self, match):
        record.note("ops.attention", node, "is not fused into attention, which permutes otherwise")
    else:
        original(self, match, graph, node)


def install(edit: Edit) -> None:
    edit.wrap(ReplacementPatternEntry, "apply", _apply)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        over_queries = (q @ k.transpose(-2, -1)).div(3.0).softmax(-2) @ v
        q, k, v = q.permute(0, 2, 1, 3), k.permute(0, 2, 3, 1), v.permute(0, 2, 1, 3)
        return ((q @ k) * 0.3).softmax(-1) @ v, over_queries

    return Demo(fn, [tuple(rand(device, 2, 3, 3, 8) for _ in range(3))])
