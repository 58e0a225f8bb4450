"""A custom op that mutates a slice of an input writes elsewhere if that input is a slice itself.

The op's stand-in keeps where the slice starts, and counts that from the start of the storage. Here
it counts from the start of the input. A slice of a data-dependent length, which torch cannot
compare with the input's, is taken by its strides.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, statically_known_true

from ...base import record
from ...base.edit import Edit, Function
from .._infra.demo import Demo, ops, rand


def _try_use_slice(original: Function, base: Tensor, tensor: Tensor) -> Any:
    """Without an answer, torch takes the slice again by its strides."""
    try:
        found = original(base, tensor)
    except GuardOnDataDependentSymNode:
        record.note_traced("ops.sliced_base", "a mutating op", "takes a data-dependent slice")
        return None
    if found is None or statically_known_true(base.storage_offset() == 0):
        return found
    dim, inset = found[0], tensor.storage_offset() - base.storage_offset()
    record.note_traced(
        "ops.sliced_base", "a mutating op", "counts its slice from its input's start"
    )
    if not statically_known_true(inset % tensor.stride(dim) == 0):
        return None
    start = inset // tensor.stride(dim)
    return dim, start, start + tensor.size(dim)


def install(edit: Edit) -> None:
    module = import_module("torch._higher_order_ops.auto_functionalize")
    edit.wrap(module, "try_use_slice", _try_use_slice)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    sense_ = ops().sense_

    def fn(x: Tensor) -> Tensor:
        sense_(x[1:3], False)
        return x + 1

    return Demo(fn, [(rand(device, 8, 4)[2:],)])
