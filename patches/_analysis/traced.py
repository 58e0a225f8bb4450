"""Remembers each node's layout as it was traced, which is eager's.

`node.meta["val"]` does not keep it: Inductor computes that again after it has rewritten the
graph, padded matmuls, frozen weights and re-laid the activations that backward receives.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch._inductor import compile_fx
from torch.fx import Node

from ...base.edit import Edit, Function
from ...base.examples import example
from ...base.layouts import is_strided
from .aliases import NOW, Aliases

_KEY = "strideguard_traced"


class _Record(NamedTuple):
    value: Any
    is_alias: bool


def value(node: Node) -> Any:
    """The node's fake value with eager's strides."""
    current = node.meta.get("val")
    traced: Any = node.meta[_KEY].value if is_known(node) else None
    if traced is current:
        return current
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
    first = NOW.source(node)
    before, after = first and first.meta.get("val"), node.meta.get("val")
    if is_strided(before) and is_strided(after) and before.itemsize != after.itemsize:
        return None  # strides count other units from here on
    return first


def _source_in_eager(node: Node) -> Node | None:
    return None if is_known(node) and not node.meta[_KEY].is_alias else _aliased(node)


EAGER = Aliases(_source_in_eager)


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
