"""Ops that stand for an in-place update in a functional graph."""

from __future__ import annotations

from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import get_mutable_args
from torch._inductor.fx_passes import reinplace
from torch.fx import Node

from .._analysis.stride_uses import argument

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
