"""Keeps an op that Inductor has made in place as the source of its result.

torch hands the result's users the updated argument instead. If that is a slice, it has another
layout than the result had in eager, and only the op's own node remembers which.
"""

from __future__ import annotations

from torch._inductor.fx_passes import reinplace
from torch.fx import Graph, Node

from ...base.edit import Edit
from ...base.layouts import is_slice, is_strided, same_layout
from .._analysis import traced
from .._hooks.passes import REINPLACE, Repair


def _lies_otherwise(node: Node) -> bool:
    home = node.args[0] if node.args else None
    if not isinstance(home, Node):
        return False
    result, updated = traced.value(node), traced.value(home)
    is_tensor = is_strided(result) and is_strided(updated)
    return is_tensor and (is_slice(updated) or not same_layout(result, updated))


def _keep_users(graph: Graph) -> Repair:
    users = {
        node: [*node.users] for node in graph.nodes if node.target in reinplace.inplaceable_ops
    }

    def repair() -> bool:
        lost = [
            (user, node.all_input_nodes[0], node)
            for node in filter(_lies_otherwise, users)
            for user in users[node]
            if user not in node.users and not user._erased
        ]
        for user, home, node in lost:
            user.replace_input_with(home, node)
        return bool(lost)

    return repair


def install(edit: Edit) -> None:
    edit.need(reinplace, "inplaceable_ops")
    edit.register(REINPLACE, _keep_users)
