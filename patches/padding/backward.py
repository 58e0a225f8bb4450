"""Under `pad_dynamic_shapes`, backward fails a stride assertion at the second shape.

The backward graph learns the strides of a saved activation only if they differ from the traced
ones at the first call, which may need no padding. So a saved activation keeps its traced strides
if padding would make them symbolic.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch._inductor import config
from torch._inductor.graph import GraphLowering

from ...base.edit import Edit
from ...base.layouts import is_strided
from .._hooks.lowering import REQUIRE, Requirement, of_use
from .._infra.demo import PADDING, Demo, rand


def _require(graph: GraphLowering) -> Iterator[Requirement]:
    if not config.pad_dynamic_shapes or graph.is_inference or graph.is_backward:
        return
    output = graph.module.graph.output_node()
    for node in output.all_input_nodes:
        value = node.meta.get("val")
        if is_strided(value) and any(isinstance(s, torch.SymInt) for s in value.stride()):
            yield from of_use(node, output, "backward cannot be told padded symbolic ones")


def install(edit: Edit) -> None:
    edit.need(GraphLowering, "is_inference", "is_backward")
    edit.register(REQUIRE, _require)


SYMPTOM = "crash: expected size ..., stride ..."


def demo(device: str) -> Demo:
    def fn(a: Tensor, b: Tensor) -> Tensor:
        return (a @ b).sin().sum(-1)

    sizes = [(4, 64), (5, 70)]
    calls = [(rand(device, n, 8, grad=True), rand(device, 8, k, grad=True)) for n, k in sizes]
    return Demo(fn, calls, dynamic=True, config={**PADDING, "pad_dynamic_shapes": True})
