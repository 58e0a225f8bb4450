"""Lowering a convolution with an unbacked length raises, and its kernel may break the promise.

The lowering orders its operands like the result, by stride hints that an unbacked size does not
have. And ATen picks its kernel at run time, by batch size and thread count among others, so
the format of the result cannot be known for sure: it is checked after the call, and copied if
it is not the promised one.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir, lowering
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ...base import record
from ...base.edit import Edit, Function
from .._hooks.codegen import CONFORM, Conform
from .._infra.demo import Demo, rand
from .._lowering.order import guessing, need_guessing

aten = torch.ops.aten
_FORWARD = (aten.convolution.default, aten._convolution.default)
_BACKWARD = aten.convolution_backward.default


def _forward(original: Function, x: ir.TensorBox, *args: Any, **kwargs: Any) -> Any:
    if not free_unbacked_symbols(x.get_size()):
        return original(x, *args, **kwargs)
    with guessing("conv.lowering"):
        return original(x, *args, **kwargs)


def _backward(original: Function, *args: Any) -> Any:
    tensors, rest = args[:3], args[3:]
    if not free_unbacked_symbols(tensors[0].get_size()):
        return original(*args)
    record.note("conv.lowering", V.graph.current_node, "calls ATen for a data-dependent size")
    # torch's lowering guards on every stride, to offer Triton templates. ATen's kernel needs none.
    if V.graph.layout_opt and len(tensors[0].get_size()) == 4:
        tensors = tuple(map(ir.ExternKernel.require_channels_last, tensors))
    return lowering.fallback_handler(_BACKWARD, add_to_fallback_set=False)(*tensors, *rest)


def install(edit: Edit) -> None:
    need_guessing(edit)
    edit.need(lowering, "fallback_handler")
    edit.need(GraphLowering, "layout_opt")
    for op in _FORWARD:
        edit.wrap(lowering.lowerings, op, _forward)
    edit.wrap(lowering.lowerings, _BACKWARD, _backward)
    edit.register(CONFORM, Conform(lambda op: op in (*_FORWARD, _BACKWARD)))


SYMPTOM = (
    "crash: Could not extract specialized integer from data-dependent expression"
    " | Cannot convert symbols to int"
)


def demo(device: str) -> Demo:
    def fn(x: Tensor, weight: Tensor, length: Tensor) -> Tensor:
        steps = torch.arange(length.item(), device=x.device)
        return torch.conv1d(x[steps][:, :, steps], weight, padding=1).relu()

    x, weight = rand(device, 12, 4, 12), rand(device, 6, 4, 3)
    return Demo(fn, [(x, weight, torch.tensor(n)) for n in (7, 1, 12)])
