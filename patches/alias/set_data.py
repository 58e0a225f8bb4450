"""After `x.data = y`, a stride assertion fails, or what was computed from `x` holds `y`'s values.

Tracing runs the assignment on the example of `x`, so Inductor compiles for the layout that `x` has
afterwards. And it puts off reading `x` until after the assignment.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx import Graph, GraphModule, Node

from ...base import record
from ...base.edit import Edit, Function
from ...base.layouts import is_strided, same_layout
from .._analysis.stride_uses import argument
from .._hooks.passes import JOINT
from .._infra.cache import KEYS
from .._infra.demo import Demo, rand

_NAME = "alias.set_data"
_BEFORE = "strideguard_before_set"


def _assigned(graph: Graph) -> list[Node]:
    calls = graph.find_nodes(op="call_function", target=torch.ops.aten.set_.source_Tensor)
    return [argument(call, 0) for call in calls if argument(call, 0).op == "placeholder"]


def _remember(graph: Graph) -> None:
    for node in _assigned(graph):
        if is_strided(value := node.meta.get("val")):
            with value.fake_mode:  # type: ignore[attr-defined]
                node.meta[_BEFORE] = value.detach()


def _placeholder(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    node = self.current_node
    if (before := node.meta.get(_BEFORE)) is not None:
        if not same_layout(before, next(self.args_iter)):
            record.note(_NAME, node, "is taken with the layout that it has before it is assigned")
        self.args_iter = itertools.chain([before], self.args_iter)
    return original(self, *args, **kwargs)


def _assign(original: Function, self: Any, self_tensor: Any, storage_tensor: Any) -> None:
    buffers = len(V.graph.buffers)
    V.graph.mark_buffer_mutated(self_tensor.get_name())
    if len(V.graph.buffers) > buffers:
        record.note(_NAME, V.graph.current_node, "comes after the earlier reads of its tensor")
    original(self, self_tensor, storage_tensor)


def _key(gm: GraphModule, inputs: Sequence[Any]) -> object:
    values = (node.meta.get(_BEFORE) for node in _assigned(gm.graph))
    return [str((value.shape, value.stride())) for value in values if value is not None]


def install(edit: Edit) -> None:
    edit.register(JOINT, _remember)
    edit.register(KEYS, _key)
    edit.need(GraphLowering, "args_iter", "mark_buffer_mutated")
    edit.wrap(GraphLowering, "placeholder", _placeholder)
    edit.wrap(ir.SetSourceTensorKernel, "__init__", _assign)


SYMPTOM = "crash: expected size ..., stride ..."


def demo(device: str) -> Demo:
    def fn(held: Tensor, new: Tensor) -> Tensor:
        before = held.sin()
        held.data = new
        return before + held

    return Demo(fn, [(rand(device, 5, 2).t(), rand(device, 2, 5))])
