"""Under `pad_dynamic_shapes`, small static strides are padded too, at a large cost in memory.

torch pads every stride that is a sympy expression, and a static size is a sympy Integer. As a
plain int it meets the threshold.

Related: https://github.com/pytorch/pytorch/pull/160997
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch._inductor import config

from ...base.edit import Edit
from .._hooks.padding import SIZES
from .._infra.demo import PADDING, Demo, any_batch, rand
from .._lowering.force import expr


def _as_plain_ints(strides: Sequence[Any], size: Sequence[Any]) -> Sequence[Any]:
    if not config.pad_dynamic_shapes:
        return size
    return [int(n) if expr(n).is_number else n for n in size]


def install(edit: Edit) -> None:
    edit.register(SIZES, _as_plain_ints)


SYMPTOM = "wrong strides"


def demo(device: str) -> Demo:
    calls = [(any_batch(rand(device, n, 5, 7)),) for n in (3, 5)]
    settings = {**PADDING, "pad_outputs": True, "pad_dynamic_shapes": True}
    return Demo(lambda x: x + 1, calls, config=settings, strides=(35, 7, 1))
