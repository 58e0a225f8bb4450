"""Lets rules say which sizes Inductor is to see when it pads a buffer's strides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.virtualized import V

from ...base import record
from ...base.edit import Edit, Function, Rules
from .._lowering.force import expr


def _pad_strides(
    original: Function, in_strides: Sequence[Any], size: Sequence[Any], dtype: torch.dtype
) -> Sequence[Any]:
    padded = original(in_strides, size, dtype)
    for patch, rule in SIZES:
        if (seen := rule(in_strides, size)) is size:
            continue
        size, again = seen, original(in_strides, seen, dtype)
        if list(again) != list(padded):
            padded = again if again is in_strides else [expr(stride) for stride in again]
            node = getattr(V.graph, "current_node", None)
            what = "leaves the strides unpadded" if list(again) == list(in_strides) else "pads"
            op = node if node and node.op == "call_function" else "a buffer"
            record.note(patch, op, f"{what} as it would with static sizes", at=node)
    return padded


def _hook(edit: Edit) -> None:
    edit.wrap(ir.Layout, "_pad_strides", _pad_strides)


# Given the strides and the sizes. It returns the very same sizes if it has nothing to say.
SIZES = Rules[Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]](_hook)
