"""Under `pad_dynamic_shapes`, backward fails a stride assertion at the second shape.

The backward graph learns the strides of a saved activation as plain numbers, those of the first
call. So a saved activation keeps its traced strides if padding would make them symbolic.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import config
from torch._inductor.virtualized import V
from torch.fx import Node

from .._hooks.lowering import pin_for
from .._infra.demo import PADDING, Demo, rand
from .._infra.edit import Edit
from .._strides.layouts import is_strided


def _saved_with_symbolic_strides(node: Node, user: Node) -> bool:
    if user.op != "output" or not config.pad_dynamic_shapes:
        return False
    graph, value = V.graph, node.meta.get("val")
    if graph.is_inference or graph.is_backward or not is_strided(value):
        return False
    return any(isinstance(stride, torch.SymInt) for stride in value.stride())


def install(edit: Edit) -> None:
    pin_for(edit, _saved_with_symbolic_strides)


def demo(device: str) -> Demo:
    def fn(a: Any, b: Any) -> Any:
        return (a @ b).sin().sum(-1)

    sizes = [(4, 37), (5, 70)]
    calls = [(rand(device, n, 8, grad=True), rand(device, 8, k, grad=True)) for n, k in sizes]
    return Demo(fn, calls, dynamic=True, config={**PADDING, "pad_dynamic_shapes": True})
