"""Remembers each node's layout as it was traced, which is eager's.

`node.meta["val"]` does not keep it: Inductor computes that again after it has rewritten the
graph, padded matmuls, frozen weights and re-laid the activations that backward receives.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch._inductor import compile_fx
from torch.fx import Node

from .._infra.edit import Edit, Function
from .._strides.examples import example
from .._strides.layouts import is_strided
from . import views

_KEY = "strideguard_traced"


class _Record(NamedTuple):
    value: Any
    is_alias: bool


def value(node: Node) -> Any:
    """The node's fake value with eager's strides."""
    current = node.meta.get("val")
    traced: Any = node.meta[_KEY].value if is_known(node) else None
    if is_strided(traced) and is_strided(current) and traced.dtype == current.dtype:
        return traced if example(traced.shape) == example(current.shape) else current
    return current


def is_known(node: Node) -> bool:
    """False outside Inductor, and for a node that one of its passes has put in."""
    return _KEY in node.meta


def was_traced_as_view(node: Node) -> bool:
    """False for a view that one of Inductor's passes has put in."""
    return is_known(node) and node.meta[_KEY].is_alias


def _aliased(node: Node) -> Node | None:
    first = views.aliased(node)
    before, after = first and first.meta.get("val"), node.meta.get("val")
    if is_strided(before) and is_strided(after) and before.itemsize != after.itemsize:
        return None  # strides count other units from here on
    return first


def source(node: Node) -> Node | None:
    """The node whose memory this one shares in eager, if it is a view or an in-place result."""
    return None if is_known(node) and not node.meta[_KEY].is_alias else _aliased(node)


def base(node: Node) -> Node:
    """The start of the node's chain of views."""
    while (parent := source(node)) is not None:
        node = parent
    return node


def readers(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each (view, user) pair, for the node itself and every view that it has in eager."""
    return views.readers(node, source)


def _record(original: Function, gm: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    for module in gm.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            if "val" in node.meta:
                node.meta[_KEY] = _Record(node.meta["val"], _aliased(node) is not None)
    return original(gm, *args, **kwargs)


def _hand_on(original: Function, self: Node, replace_with: Any, *args: Any, **kwargs: Any) -> Any:
    users = original(self, replace_with, *args, **kwargs)
    if is_known(self) and isinstance(replace_with, Node):
        replace_with.meta.setdefault(_KEY, self.meta[_KEY])
    return users


def install(edit: Edit) -> None:
    edit.wrap(compile_fx, "_recursive_joint_graph_passes", _record)
    edit.wrap(Node, "replace_all_uses_with", _hand_on)
