"""An autograd function whose backward updates a result raises "was invalid, but is output".

A compiled backward can write only to what was an input of its forward, so no graph that holds both
is right. Here the graph breaks at that function.

https://github.com/pytorch/pytorch/issues/172956
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._dynamo.symbolic_convert import tls
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ...base import record
from ...base.edit import Edit
from .._analysis.names import name_of
from .._hooks.breaks import Break, break_at, need_breaks
from .._hooks.dynamo import CAPTURED, Captured, values_of, written_by
from .._infra.demo import Demo, rand
from ._sharing import storage_of, storages_of


def _written_in_backward(node: Node) -> set[int]:
    """The storages of its arguments and its results."""
    if name_of(node) != "autograd_function_apply":
        return set()
    owner, modules = node.graph.owning_module, tls.current_tx.output.nn_modules
    names = (str(body.target) for body in node.all_input_nodes[:2])
    forward, backward = (getattr(owner, name, None) or modules[name] for name in names)
    written = {storage_of(fake) for each in backward.graph.nodes for fake in written_by(each)}
    # Its results are other fakes than those that its forward returns.
    returned = tree_leaves(forward.graph.output_node().args)
    inner = (getattr(n, "meta", {}).get("example_value") for n in returned)
    pairs = zip(inner, tree_leaves(node.meta.get("example_value")), strict=False)
    return written | storages_of(b for a, b in pairs if written & storages_of([a]))


def _check(graph: Captured) -> None:
    for _, call in graph.calls:
        if written := _written_in_backward(call):
            results = graph.gm.graph.output_node().all_input_nodes
            returned = {storage_of(fake) for node in results for fake in values_of(node)}
            if (written & returned).difference(storage_of(x.fake_tensor) for x in graph.inputs):
                reason = (
                    f"strideguard: {record.line_of(call)}: the backward of this autograd function "
                    "updates a tensor that the compiled function makes and returns. Return a "
                    "clone of it, or make it outside and pass it in."
                )
                title = "Result that backward updates"
                applies = lambda node: bool(_written_in_backward(node))  # noqa: E731
                break_at(graph, call, Break("alias.backward_write", title, reason, applies))


def install(edit: Edit) -> None:
    need_breaks(edit)
    edit.register(CAPTURED, _check)


SYMPTOM = "crash: was invalid, but is output"


class _AddsUpGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, total: Tensor) -> Tensor:
        ctx.save_for_backward(total)
        return x * 2

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ctx.saved_tensors[0].add_(grad)
        return grad * 2, None


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> tuple[Tensor, Tensor]:
        total = torch.zeros_like(x)
        return _AddsUpGradients.apply(x, total), total

    return Demo(fn, [(rand(device, 4, grad=True),)], then=lambda *results: results)
