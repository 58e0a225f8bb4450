"""Intermediates with a dynamic batch are not padded, though static ones are.

The cause and the cure are those of padding.dynamic_batch. Whether padding pays depends on the
program and the device, so this is applied only when it is asked for by name.

Related: https://github.com/pytorch/pytorch/pull/159404
"""

from __future__ import annotations

from torch import Tensor

from ...base.edit import Edit
from .._hooks.padding import SIZES
from .._infra.demo import PADDING, WIDE, Demo, any_batch, rand
from .dynamic_batch import with_static_batch


def install(edit: Edit) -> None:
    edit.register(SIZES, with_static_batch)


SYMPTOM = "wasteful layout"


def demo(device: str) -> Demo:
    def fn(x: Tensor, weight: Tensor) -> Tensor:
        return x.sin() @ weight

    calls = [(any_batch(rand(device, n, WIDE)), rand(device, WIDE, 4)) for n in (3, 5)]
    return Demo(fn, calls, config=PADDING, code=lambda text: "1026), (1056, 1)" in text)
