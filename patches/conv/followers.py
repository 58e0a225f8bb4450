"""Pools, norms and upsampling fail to trace, or lose channels-last, on an unbacked batch.

They ask which memory format their input suggests. The C++ rule guards on the size being 0,
and the Python rule answers "contiguous" because it might be. The answer only picks a layout,
so here it is given for a typical size.

https://github.com/pytorch/pytorch/issues/82846
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import _prims_common
from torch.fx.experimental.sym_node import SymNode, wrap_node

from ..shared.demo import Demo, masks, rand
from ..shared.edit import Edit, Function
from ..shared.strides import example, is_unbacked


def _python_rule(original: Function, shape: Sequence[Any], strides: Sequence[Any]) -> bool:
    if is_unbacked((*shape, *strides)):
        shape, strides = example(shape), example(strides)
    return original(shape, strides)


def _cpp_rule(rank: int, original: Function, self: Any, sizes: Any, strides: Any) -> Any:
    shape, steps = list(map(wrap_node, sizes)), list(map(wrap_node, strides))
    if not is_unbacked((*shape, *steps)):
        return original(self, sizes, strides)
    like = _prims_common.are_strides_like_channels_last_or_false(shape, steps)
    return self.wrap_bool(len(shape) == rank and like)


def install(edit: Edit) -> None:
    edit.wrap(_prims_common, "are_strides_like_channels_last_or_false", _python_rule)
    edit.wrap(SymNode, "is_channels_last_strides_2d", functools.partial(_cpp_rule, 4))
    edit.wrap(SymNode, "is_channels_last_strides_3d", functools.partial(_cpp_rule, 5))


def demo(device: str) -> Demo:
    def fn(x: Any, keep: Any) -> Any:
        kept = x.movedim(1, -1)[keep].movedim(-1, 1)
        functional = torch.nn.functional
        return functional.avg_pool2d(kept, 2), functional.adaptive_avg_pool2d(kept, 1)

    x = rand(device, 5, 4, 6, 6, last=True)
    return Demo(fn, [(x, keep) for keep in masks(device, 5, 3, 1)])
