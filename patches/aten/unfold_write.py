"""A write through `unfold` zeroes the elements that no window covers.

The trace carries the write back to the base with the gradient formula of `unfold`, which knows
nothing of what was there. And it refuses a write through `as_strided` on a view. Here either
write goes through the equivalent `as_strided` view of the base.

https://github.com/pytorch/pytorch/issues/198102
"""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.utils._pytree import tree_map_only

from .._hooks.functionalize import base_of, steps_to, updated_by, value_of
from .._infra.demo import Demo, rand
from .._infra.edit import Edit, Function

aten = torch.ops.aten


def _is_window(tensor: FunctionalTensor) -> bool:
    steps = steps_to(tensor)
    cut = aten.unfold.default in steps or aten.as_strided.default in steps[1:]
    return cut and base_of(tensor).dtype == tensor.dtype


def _as_window(tensor: FunctionalTensor) -> torch.Tensor:
    base = base_of(tensor)
    inset = value_of(tensor).storage_offset() - value_of(base).storage_offset()
    return base.as_strided(tensor.shape, tensor.stride(), base.storage_offset() + inset)


def _dispatch(
    original: Function, self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    unfolded = [t for t in updated_by(func, args, kwargs) if _is_window(t)]
    if not unfolded:
        return original(self, func, types, args, kwargs)
    with self:
        windows = {id(t): _as_window(t) for t in unfolded}
        args, kwargs = tree_map_only(
            FunctionalTensor, lambda t: windows.get(id(t), t), (args, kwargs or {})
        )
        result = func(*args, **kwargs)
    back = {id(windows[id(t)]): t for t in unfolded}
    return tree_map_only(FunctionalTensor, lambda t: back.get(id(t), t), result)


def install(edit: Edit) -> None:
    edit.wrap(FunctionalTensorMode, "__torch_dispatch__", _dispatch)


def demo(device: str) -> Demo:
    def fn(x: Any) -> Any:
        y = x + 1
        y.unfold(1, 2, 4).neg_()
        return y

    return Demo(fn, [(rand(device, 3, 10),)])
