"""The gradient is silently wrong if an output has overlapping elements, as `unfold` gives.

Backward copies the incoming gradient into the output's strides, where its elements overwrite each
other. torch makes an exception for a stride of 0 only; here any overlap is one.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._functorch._aot_autograd.schemas import MemoryFormatMeta

from ...base import record
from ...base.edit import Edit, Function
from ...base.layouts import is_strided, may_overlap
from .._infra.demo import Demo, rand


def _from_tensor(original: Function, t: Tensor, *args: Any, **kwargs: Any) -> Any:
    meta = original(t, *args, **kwargs)
    if meta is not None and meta.memory_format is None and is_strided(t) and may_overlap(t):
        what = "takes its gradient contiguous, because its elements overlap"
        record.note("view.tangents", "an output", what)
        return MemoryFormatMeta(memory_format=torch.contiguous_format)
    return meta


def install(edit: Edit) -> None:
    edit.wrap(MemoryFormatMeta, "from_tensor", _from_tensor)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    return Demo(lambda x: x.sin().unfold(1, 2, 1), [(rand(device, 3, 4, grad=True),)])
