"""With inputs that overlap, a returned view shows other elements than in eager.

AOTAutograd passes the base of such inputs in their place. It then cuts a returned view of one of
them from that base, by the ops that were meant for the input. And it renumbers the base of a view
of another result as if that were an input.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import Tensor
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch._aot_autograd.schemas import OutputType

from ...base import record
from ...base.edit import Edit, Function
from .._infra.demo import Demo, rand

_OF_INPUTS = (OutputType.alias_of_input, OutputType.is_input)


def _metadata(
    original: Function, m: Any, synthetic_base_info: list[Any], *args: Any, **kwargs: Any
) -> Any:
    outputs = m.output_info
    m.output_info = [
        old if old.output_type in _OF_INPUTS else dataclasses.replace(old, base_idx=None)
        for old in outputs
    ]
    try:
        result = original(m, synthetic_base_info, *args, **kwargs)
    finally:
        m.output_info = outputs
    infos = result[0].output_info
    for n, old in enumerate(outputs):
        if old.output_type not in _OF_INPUTS:
            infos[n] = old
        elif not isinstance(synthetic_base_info[old.base_idx], int):
            infos[n] = dataclasses.replace(
                infos[n], output_type=OutputType.alias_of_input, view_meta_sequence=None
            )
            record.note(
                "alias.returned_views", "inputs that overlap", "are returned where they lie"
            )
    return result


def install(edit: Edit) -> None:
    edit.wrap(runtime_wrappers, "create_synthetic_base_metadata", _metadata)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(whole: Tensor, part: Tensor) -> Tensor:
        whole.mul_(2)
        return part[1]

    whole = rand(device, 6, 3)
    return Demo(fn, [(whole, whole[2:])])
