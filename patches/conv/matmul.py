"""A batched matmul on a data-dependent length fails to lower on a CPU.

The lowering compares the operands' strides with their sizes. That only picks a layout, so here it
sees those of a typical length. Up to torch 2.14, attention has the like trouble: see `_attention`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._inductor import lowering
from torch._inductor.virtualized import V
from torch.utils._python_dispatch import _disable_current_modes

from ...base import record
from ...base.edit import Edit, Function
from ...base.examples import example, is_unbacked
from ...base.layouts import is_strided
from .._infra.demo import Demo, masks, rand


def _has_unbacked_matrices(value: Any) -> bool:
    on_cpu = is_strided(value) and value.is_cpu
    return on_cpu and is_unbacked((*value.shape[-2:], *value.stride()[-2:]))


def _lower(original: Function, *args: Any, **kwargs: Any) -> Any:
    node = V.graph.current_node
    values = {each: each.meta.get("val") for each in node.all_input_nodes}
    values = {n: v for n, v in values.items() if _has_unbacked_matrices(v)}
    for each, value in values.items():
        with _disable_current_modes():
            layout = ([abs(n) for n in example(part)] for part in (value.shape, value.stride()))
            each.meta["val"] = torch.empty_strided(*layout, dtype=value.dtype, device="meta")
        record.note("conv.matmul", node, "takes its operands' layout from a typical size")
    try:
        return original(*args, **kwargs)
    finally:
        for each, value in values.items():
            each.meta["val"] = value


def install(edit: Edit) -> None:
    edit.wrap(lowering.lowerings, torch.ops.aten.bmm.default, _lower)


SYMPTOM = "crash: Could not guard on data-dependent expression"


def demo(device: str) -> Demo:
    def fn(x: Tensor, keep: Tensor) -> Tensor:
        frames = x[..., keep].sin()
        return (frames.mT @ frames).softmax(-1) @ frames.mT

    return Demo(fn, [(rand(device, 2, 4, 8), keep) for keep in masks(device, 8, 5, 3)])
