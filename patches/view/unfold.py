"""`unfold` along an unbacked dimension raises in the lowering.

It wants the size only to estimate how often each element is read, so a guess will do.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import lowering

from ..shared.demo import Demo, masks, rand
from ..shared.edit import Edit, Function
from ..shared.order import guessing, need_guessing


def _unfold(original: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    with guessing():
        return original(x, *args, **kwargs)


def install(edit: Edit) -> None:
    need_guessing(edit)
    edit.wrap(lowering.lowerings, torch.ops.aten.unfold.default, _unfold)


def demo(device: str) -> Demo:
    def fn(x: Any, keep: Any) -> Any:
        signal = x[keep]
        torch._check(signal.size(0) >= 3)
        return signal.unfold(0, 3, 1).sum(-1)

    return Demo(fn, [(rand(device, 8), keep) for keep in masks(device, 8, 4, 6)])
