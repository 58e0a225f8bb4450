"""An adaptive pool on a data-dependent length fails to lower, and its backward fails to trace.

The lowering works out the windows at compile time. Here ATen's kernel does it at run time, as it
does for large windows.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._inductor import lowering
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ...base import record
from ...base.edit import Edit, Function
from .._infra.demo import Demo, masks, rand
from ._suggest import guessed_meta

aten = torch.ops.aten


def _lower(op: Any, original: Function, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not free_unbacked_symbols(x.get_size()[-2:]):
        return original(x, *args, **kwargs)
    record.note("conv.pools", V.graph.current_node, "works out its windows at run time")
    return lowering.fallback_handler(op, add_to_fallback_set=False)(x, *args, **kwargs)


def install(edit: Edit) -> None:
    for op in (aten._adaptive_avg_pool2d.default, aten.adaptive_max_pool2d.default):
        edit.wrap(lowering.lowerings, op, partial(_lower, op))
    backward = aten._adaptive_avg_pool2d_backward.default
    edit.wrap(backward.py_kernels, torch._C.DispatchKey.Meta, guessed_meta)
    edit.refresh(backward._dispatch_cache.clear)


SYMPTOM = (
    "crash: Could not extract specialized integer from data-dependent expression"
    " | Cannot convert symbols to int"
)


def demo(device: str) -> Demo:
    def fn(x: Tensor, keep: Tensor) -> Tensor:
        frames = x[..., keep]
        torch._check(frames.size(2) >= 1)
        return torch.nn.functional.adaptive_avg_pool1d(frames, 3)

    return Demo(fn, [(rand(device, 2, 4, 8), keep) for keep in masks(device, 8, 5, 7)])
