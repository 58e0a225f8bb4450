"""`torch.cond` takes dense results of a symbolic size for slices, and refuses them.

To merge the branches' results it rebuilds their strides from the sizes, and does not recognise
`Max(1, n)` as `n`. Results that are laid out alike need no merging.
"""

from __future__ import annotations

import functools
from importlib import import_module
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from .._infra.demo import Demo, masks, rand
from .._infra.edit import Edit, Function
from .._strides.layouts import is_strided, lies_in, order_of

_COND = "torch._higher_order_ops.cond"  # the package has a function of the same name


def _describe(tensor: torch.Tensor) -> list[Any]:
    return [tensor.dtype, tensor.device, *map(str, tensor.shape), order_of(tensor)]


def _merge(outer: Any, original: Function, a: Any, b: Any, mode: Any) -> Any:
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    dense = all(is_strided(t) and lies_in(t, order_of(t)) for t in (a, b))
    if not dense or not a._has_symbolic_sizes_strides or _describe(a) != _describe(b):
        return original(a, b, mode)
    if not free_unbacked_symbols(a) <= free_unbacked_symbols(outer):  # one from inside a branch
        return original(a, b, mode)
    return a.new_empty_strided(a.shape, a.stride())


def _fake(
    original: Function, mode: Any, pred: Any, true_fn: Any, false_fn: Any, operands: Any
) -> Any:
    merging = Edit()
    merging.wrap(import_module(_COND), "_merge_output", functools.partial(_merge, list(operands)))
    with merging:
        return original(mode, pred, true_fn, false_fn, operands)


def install(edit: Edit) -> None:
    edit.need_wrappable(import_module(_COND), "_merge_output", functools.partial(_merge, []))
    edit.wrap(torch.ops.higher_order.cond.python_key_table, FakeTensorMode, _fake)


def demo(device: str) -> Demo:
    def fn(x: Any, keep: Any, flag: Any) -> Any:
        columns = x[:, keep]
        return torch.cond(
            flag, lambda y: y.new_ones(y.shape), lambda y: y.new_zeros(y.shape), (columns,)
        )

    x, flag = rand(device, 4, 8), torch.tensor(True, device=device)
    return Demo(fn, [(x, keep, flag) for keep in masks(device, 8, 3, 5)])
