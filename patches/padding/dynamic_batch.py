"""Under `pad_outputs`, a tensor is not padded if its outermost dimension is dynamic.

torch gives up if any size is symbolic, but the outermost size enters no stride. The padded
strides are static, so one graph serves every batch size.

https://github.com/pytorch/pytorch/pull/159404
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch._inductor import config

from ...base.edit import Edit
from .._hooks.padding import SIZES
from .._infra.demo import PADDING, Demo, any_batch, rand
from .._lowering.force import expr


def with_static_batch(strides: Sequence[Any], size: Sequence[Any]) -> Sequence[Any]:
    """`size`, with a number for the outermost dimension if that alone is symbolic."""
    symbolic = [dim for dim, n in enumerate(size) if not expr(n).is_number]
    if len(symbolic) != 1 or not all(expr(stride).is_number for stride in strides):
        return size
    batch = symbolic[0]
    others = (stride for dim, stride in enumerate(strides) if dim != batch and size[dim] != 1)
    if any(stride >= strides[batch] for stride in others):
        return size
    return [*size[:batch], 2, *size[batch + 1 :]]


def _under_pad_outputs(strides: Sequence[Any], size: Sequence[Any]) -> Sequence[Any]:
    return with_static_batch(strides, size) if config.pad_outputs else size


def install(edit: Edit) -> None:
    edit.register(SIZES, _under_pad_outputs)


SYMPTOM = "wrong strides"


def demo(device: str) -> Demo:
    calls = [(any_batch(rand(device, n, 50, 1025)),) for n in (3, 5)]
    settings = {**PADDING, "pad_outputs": True}
    return Demo(lambda x: x + 1, calls, config=settings, strides=(52800, 1056, 1))
