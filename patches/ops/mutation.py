"""With dynamic sizes, a custom op that mutates a slice writes to the wrong elements.

The slice is rebuilt from its base with `aten.sym_storage_offset`. That has no lowering, so it is
measured at run time on a copy of the slice, where it is 0. The traced value is eager's.

https://github.com/pytorch/pytorch/issues/198068
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V

from ...base import record
from ...base.edit import Edit
from .._infra.demo import Demo, ops, rand
from .._lowering.force import expr


def _storage_offset(x: ir.TensorBox) -> Any:
    record.note("ops.mutation", V.graph.current_node, "is the offset that the slice has in eager")
    return expr(V.graph.current_node.meta["val"])


def install(edit: Edit) -> None:
    edit.replace(lowering.lowerings, torch.ops.aten.sym_storage_offset.default, _storage_offset)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    sense_ = ops().sense_

    def fn(x: Tensor) -> Tensor:
        y = x + 1
        sense_(y[2:, 1:])
        return y * 2

    return Demo(fn, [(rand(device, 6, 10),), (rand(device, 7, 13),)], dynamic=True)
