"""A custom op whose `register_fake` gives wrong strides crashes, or corrupts what reads it.

The code after the op is generated for the fake's strides. Here a result with other strides is
copied into those, with one warning for the op. A right fake costs a comparison and no copy.

https://github.com/NVIDIA/cuEquivariance/issues/223
"""

from __future__ import annotations

from ...base.edit import Edit
from ...base.operators import is_custom
from .._hooks.codegen import CONFORM, Conform
from .._infra.demo import Demo, ops, rand


def install(edit: Edit) -> None:
    edit.register(CONFORM, Conform(is_custom, warn=True))


SYMPTOM = "crash: expected size ..., stride ..."


def demo(device: str) -> Demo:
    op = ops().wrong_fake
    return Demo(lambda x: op(x.t()).sum(0), [(rand(device, 6, 10),)])
