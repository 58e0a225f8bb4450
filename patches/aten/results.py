"""An ATen op that Inductor calls as it is fails the stride assertion on its result.

The op's meta and its kernel disagree for this layout, dtype or device. aten.rules corrects the
metas that are known to; this makes every other one harmless, by a copy where they disagree.

Related: https://github.com/pytorch/pytorch/issues/141426
"""

from __future__ import annotations

import torch
from torch import Tensor

from ...base.edit import Edit
from ...base.operators import is_custom
from .._hooks.codegen import CONFORM, Conform
from .._infra.demo import Demo, rand


def install(edit: Edit) -> None:
    convolutions = ("aten::convolution", "aten::convolution_backward")  # conv.lowering has these
    edit.register(CONFORM, Conform(lambda op: not is_custom(op) and op.name() not in convolutions))


SYMPTOM = "crash: expected size ..., stride ..."


def demo(device: str) -> Demo:
    def fn(grad: Tensor, x: Tensor) -> Tensor:
        return torch.ops.aten.replication_pad2d_backward(grad, x, [1, 1, 1, 1]).sum((0, 2, 3))

    return Demo(fn, [(rand(device, 2, 4, 5, 7), rand(device, 2, 4, 3, 5, last=True))])
