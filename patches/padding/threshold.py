"""Under `pad_dynamic_shapes`, small static strides are padded too, at a large cost in memory.

torch pads every stride that is a sympy expression, and a static size is a sympy Integer. As a
plain int it meets the threshold.

https://github.com/pytorch/pytorch/issues/160997
"""

from __future__ import annotations

from typing import Any

from torch._inductor import config, ir

from .._hooks.force import expr
from .._infra.demo import PADDING, Demo, any_batch, rand
from .._infra.edit import Edit, Function


def _pad_strides(original: Function, in_strides: Any, size: Any, dtype: Any) -> Any:
    if not config.pad_dynamic_shapes:
        return original(in_strides, size, dtype)
    padded = original(in_strides, [int(n) if expr(n).is_number else n for n in size], dtype)
    return padded if padded is in_strides else [expr(stride) for stride in padded]


def install(edit: Edit) -> None:
    edit.wrap(ir.Layout, "_pad_strides", _pad_strides)


def demo(device: str) -> Demo:
    calls = [(any_batch(rand(device, n, 5, 7)),) for n in (3, 5)]
    settings = {**PADDING, "pad_outputs": True, "pad_dynamic_shapes": True}
    return Demo(lambda x: x + 1, calls, config=settings, strides=(35, 7, 1))
