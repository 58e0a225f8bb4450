"""Switches dropout off. A mask is drawn in memory order, so another layout rightly gives another.

A result that depends on such a mask cannot be told right or wrong.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from ..base.edit import Edit
from .captured import copy_of

_DROPOUTS = [name for name in vars(F) if "dropout" in name and not name.startswith("_")]
_ATTENTION = "scaled_dot_product_attention"
_attend = F.scaled_dot_product_attention
# Where each function takes its probability.
_PLACES = {
    **dict.fromkeys(_DROPOUTS, (1, "p")),
    _ATTENTION: (4, "dropout_p"),
    "multi_head_attention_forward": (10, "dropout_p"),
}


def _with_zero(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    position, keyword = _PLACES[name]
    if len(args) > position:
        return (*args[:position], 0.0, *args[position + 1 :]), kwargs
    return args, {**kwargs, keyword: 0.0}


def _kept(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input.clone()


def _attend_to_all(*args: Any, **kwargs: Any) -> Tensor:
    args, kwargs = _with_zero(_ATTENTION, args, kwargs)
    return _attend(*args, **kwargs)


@contextmanager
def without_dropout() -> Iterator[None]:
    """Switches dropout off for every thread."""
    edit = Edit()
    for name in _DROPOUTS:
        edit.replace(F, name, _kept)
    edit.replace(F, _ATTENTION, _attend_to_all)
    with edit:
        yield


def _drops(node: Node) -> str | None:
    name = getattr(node.target, "__name__", "") if node.op == "call_function" else ""
    is_torchs = any(getattr(module, name, None) is node.target for module in (F, torch))
    if name in _PLACES and is_torchs:
        position, keyword = _PLACES[name]
        default = name in _DROPOUTS
        given = node.args[position : position + 1] or [node.kwargs.get(keyword, default)]
        return name if given[0] else None
    return None


def graph_without_dropout(gm: GraphModule) -> GraphModule:
    """Returns a copy, or the graph itself if it drops nothing."""
    bodies = {name: each for name, each in gm.named_children() if isinstance(each, GraphModule)}
    calm = {name: graph_without_dropout(body) for name, body in bodies.items()}
    if calm == bodies and not any(map(_drops, gm.graph.nodes)):
        return gm
    graph = copy_of(gm.graph)
    for node in graph.nodes:
        if name := _drops(node):
            node.args, node.kwargs = _with_zero(name, node.args, node.kwargs)
    copy = GraphModule(gm, graph)
    for name, body in calm.items():
        setattr(copy, name, body)
    return copy
