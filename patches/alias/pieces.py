"""Pieces of an updated input, as from `unbind` or `split`, are returned as copies.

AOTAutograd hides from autograd that such results are views, and so does not cut them from the input
again. They then show its new value, which is a tensor of its own, and miss each later update. Here
they count as any other view, in a graph that updates their input.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext

from ...base import record
from ...base.edit import Edit, Function
from .._hooks.dynamo import CAPTURED, Captured, is_written, values_of
from .._infra.demo import Demo, rand
from ._sharing import storage_of

_SHOWN = "strideguard_pieces_are_views"


def _find(graph: Captured) -> None:
    updated = {storage_of(arg.fake_tensor) for arg in graph.inputs if is_written(arg.fake_tensor)}
    results = graph.gm.graph.output_node().all_input_nodes if updated else ()
    returned = updated & {storage_of(x) for n in results for x in values_of(n) if x.grad_fn}
    for _, node in graph.calls if returned else ():
        has_pieces = isinstance(node.meta.get("example_value"), (tuple, list))
        if has_pieces and not returned.isdisjoint(map(storage_of, values_of(node))):
            setattr(TracingContext.get(), _SHOWN, True)
            record.note("alias.pieces", node, "returns views of the input that was updated")


def _is_hidden(original: Function, tensor: Tensor) -> Any:
    return original(tensor) and not hasattr(TracingContext.try_get(), _SHOWN)


def install(edit: Edit) -> None:
    edit.register(CAPTURED, _find)
    edit.wrap(torch, "_functionalize_is_multi_output_view", _is_hidden)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> tuple[Tensor, Tensor]:
        x.data.mul_(2)
        return x.unbind(1)[0], x

    return Demo(fn, [(rand(device, 3, 4, grad=True),)])
