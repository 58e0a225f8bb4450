"""Tells the ops and graphs that may not be run a second time."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule


def has_side_effects(gm: GraphModule) -> bool:
    """Whether running the graph again would do more than write to the copies of its inputs."""
    graphs = [module.graph for module in gm.modules() if isinstance(module, GraphModule)]
    return any(is_effectful(node.target) for graph in graphs for node in graph.nodes)


def is_effectful(op: Any) -> bool:
    if isinstance(op, torch._ops.OpOverloadPacket):
        return any(is_effectful(getattr(op, name)) for name in op.overloads())
    if isinstance(op, torch._ops.OperatorBase):
        return "c10d" in str(op) or bool(torch._higher_order_ops.effects.has_effects(op))
    return "distributed" in (getattr(op, "__module__", None) or "")
