"""Ops that stand for an in-place update in a functional graph, and what becomes of them."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import get_mutable_args
from torch._inductor.fx_passes import reinplace
from torch.fx import Node

from .._hooks import views
from .._hooks.observers import argument

higher_order = torch.ops.higher_order
STAND_INS = (
    higher_order.auto_functionalized,
    higher_order.auto_functionalized_v2,
    higher_order.triton_kernel_wrapper_functional,
)


def updated_by(node: Node) -> dict[Any, Any]:
    """The arguments that a custom op or a Triton kernel writes to, by torch's key for each."""
    named: Any = node.kwargs
    if node.target is higher_order.auto_functionalized_v2:
        return dict(enumerate(named["_all_bases"]))
    if node.target is higher_order.auto_functionalized:
        return {name: named[name] for name in get_mutable_args(argument(node, 0))[0]}
    return {name: named["kwargs"][name] for name in named["tensors_to_clone"]}


def may_go_in_place(node: Node) -> bool:
    tables = (STAND_INS, reinplace.inplaceable_ops, reinplace.inplaceable_foreach_ops)
    return any(node.target in table for table in tables)


def _base_in_place(piece: Node) -> Node | None:
    """If this is the new value of what a custom op now updates in place, the old one."""
    call = argument(piece, 0)
    cloned = call.meta.get("only_clone_these_tensors")
    if call.target is not higher_order.auto_functionalized_v2 or cloned is None:
        return None
    bases = updated_by(call)
    n = argument(piece, 1) - len(call.meta["val"]) + len(bases)
    return None if n in cloned else bases.get(n)


def lives_in(node: Node) -> Node | None:
    """As `views.aliased`, but it knows the ops that reinplacing leaves behind."""
    if node.target is reinplace._inplace_generalized_scatter:
        return argument(node, 0)
    is_piece = node.target is operator.getitem and isinstance(node.args[0], Node)
    return (is_piece and _base_in_place(node)) or views.aliased(node)


def tenants(node: Node, until: Node) -> list[Node]:
    """The node and all that lie in its memory, but for `until` and what comes of that."""
    found = [node]
    for each in found:
        for user in each.users:
            results = user.users if user.target in STAND_INS else [user]
            found += [n for n in results if n is not until and lives_in(n) is each]
    return found
