"""Lets rules keep a copy that Inductor's `remove_noop_ops` would replace by its source."""

from __future__ import annotations

from collections.abc import Callable

from torch._inductor.fx_passes import post_grad
from torch.fx import Node

from .._infra.edit import Edit, Function, Rules


def _same_meta(original: Function, node1: Node, node2: Node) -> bool:
    return original(node1, node2) and not any(rule(node1, node2) for _, rule in KEEP)


def _hook(edit: Edit) -> None:
    edit.wrap(post_grad, "same_meta", _same_meta)


KEEP = Rules[Callable[[Node, Node], bool]](_hook)  # given the copy and its source
