"""`unfold` along an unbacked dimension raises in the lowering, and some windows come back copied.

It wants the size only to estimate how often each element is read, so a guess will do. And it gives
a formula for the index, from which torch cannot always read strides: here they are stated.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V

from ...base import record
from ...base.edit import Edit, Function
from .._analysis.aliases import NOW
from .._infra.demo import Demo, masks, rand
from .._lowering.force import need_forcing, view_of
from .._lowering.order import guessing, need_guessing


def _unfold(original: Function, x: ir.TensorBox, *args: Any, **kwargs: Any) -> Any:
    with guessing("view.unfold"):
        windows = original(x, *args, **kwargs)
    settled = ir.is_storage_and_layout(x) and type(x.get_layout()) is ir.FixedLayout
    if kwargs or not settled or not x.get_size():
        return windows
    node = V.graph.current_node
    if NOW.is_returned(node):
        record.note("view.unfold", node, "states its strides, so that it is returned as a view")
    dimension, _, step = args
    strides = [*x.get_stride(), x.get_stride()[dimension]]
    strides[dimension % len(x.get_size())] *= step
    return view_of(x, windows.get_size(), strides, 0, x.get_dtype())


def install(edit: Edit) -> None:
    need_guessing(edit)
    need_forcing(edit)
    edit.wrap(lowering.lowerings, torch.ops.aten.unfold.default, _unfold)


SYMPTOM = (
    "crash: Could not extract specialized integer from data-dependent expression"
    " | Cannot convert symbols to int"
)


def demo(device: str) -> Demo:
    def fn(x: Tensor, keep: Tensor) -> Tensor:
        signal = x[keep]
        torch._check(signal.size(0) >= 3)
        return signal.unfold(0, 3, 1).sum(-1)

    return Demo(fn, [(rand(device, 8), keep) for keep in masks(device, 8, 4, 6)])
