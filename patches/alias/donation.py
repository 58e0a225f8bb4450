"""Backward overwrites a result of forward, or an input.

It may reuse the memory of what was saved for it, unless that is shared, which torch asks of the
fake tensors. Once a copy has been dropped they no longer tell. Here the graph is asked too.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch._functorch._aot_autograd import graph_compile
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from .._infra import record
from .._infra.demo import Demo, rand
from .._infra.edit import Edit, Function
from ._graphs import is_input, owner


def _donated(
    original: Function, fw_module: GraphModule, bw_module: GraphModule, fw_metadata: Any
) -> list[int]:
    donated = original(fw_module, bw_module, fw_metadata)
    results = tree_leaves(fw_module.graph.output_node().args)
    saved = results[fw_metadata.tensors_saved_for_backwards_slice]
    shown = {owner(node) for node in results[: fw_metadata.num_forward] if isinstance(node, Node)}
    free = []
    for place in donated:
        node = saved[place - fw_metadata.num_symints_saved_for_bw]
        if owner(node) in shown or is_input(owner(node)):
            record.note(
                "alias.donation", node, "is not reused by backward, since the caller has it"
            )
        else:
            free.append(place)
    return free


def install(edit: Edit) -> None:
    edit.wrap(graph_compile, "collect_bw_donated_buffer_idxs", _donated)


def demo(device: str) -> Demo:
    def fn(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        y = (x @ weight).clone()
        return y.sin(), y[None]

    return Demo(fn, [(rand(device, 4, 6, grad=True), rand(device, 6, 5))])
