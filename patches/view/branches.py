"""`torch.cond` refuses dense results with an unbacked size: "not a simple accumulative multiplication".

It rebuilds the strides from the sizes, and does not recognise `Max(1, n)` as `n`. Here it is
shown results whose strides are plain products.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch

from ..shared.demo import Demo, masks, rand
from ..shared.edit import Edit, Function
from ..shared.strides import dense, is_strided, is_unbacked, lies_in, order_of


def _with_plain_strides(value: Any) -> Any:
    if not (is_strided(value) and is_unbacked(value.stride()) and lies_in(value, order_of(value))):
        return value
    return value.new_empty_strided(value.shape, dense(value.shape, order_of(value)))


def _merge_output(original: Function, *args: Any) -> Any:
    return original(*torch.utils._pytree.tree_map(_with_plain_strides, args))


def install(edit: Edit) -> None:
    edit.wrap(import_module("torch._higher_order_ops.cond"), "_merge_output", _merge_output)


def demo(device: str) -> Demo:
    def fn(x: Any, keep: Any, flag: Any) -> Any:
        columns = x[:, keep]
        return torch.cond(
            flag, lambda y: y.new_ones(y.shape), lambda y: y.new_zeros(y.shape), (columns,)
        )

    x, flag = rand(device, 4, 8), torch.tensor(True, device=device)
    return Demo(fn, [(x, keep, flag) for keep in masks(device, 8, 3, 5)])
