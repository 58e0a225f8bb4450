"""An out-of-place `index_put` or scatter on a broadcast tensor changes all its rows at once.

Inductor updates the argument in place if nothing else needs it, even where its elements share
memory. Here such an argument is copied first, as the op itself would have done.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch._inductor.fx_passes import reinplace
from torch.fx import Graph

from ...base import record
from ...base.edit import Edit
from ...base.layouts import may_overlap
from .._analysis.aliases import NOW
from .._analysis.stride_uses import argument
from .._hooks.passes import REINPLACE
from .._infra.demo import Demo, rand
from ._graphs import copy_of, is_input, is_tensor


def _copy_first(graph: Graph) -> None:
    for op in reinplace.inplaceable_ops:
        for node in graph.find_nodes(op="call_function", target=op):
            target = argument(node, 0)
            if (
                is_tensor(target)
                and may_overlap(target.meta["val"])
                and not is_input(NOW.base(target))
            ):
                node.update_arg(0, copy_of(target, node))
                record.note("alias.repeated", node, "is not made in place on a broadcast tensor")


def install(edit: Edit) -> None:
    edit.need(reinplace, "inplaceable_ops")
    edit.register(REINPLACE, _copy_first)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(row: Tensor, places: Tensor, extra: Tensor) -> Tensor:
        return row.sin().expand(3, 5).index_add(0, places, extra)

    places = torch.tensor([2, 2, 0, 2], device=device)
    return Demo(fn, [(rand(device, 1, 5), places, rand(device, 4, 5))])
