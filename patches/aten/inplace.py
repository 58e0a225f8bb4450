"""After an in-place update, a tensor has other strides in the trace than in eager.

The trace replaces `x.op_()` by `op(x)`, whose result has no gaps, and for many ops is contiguous.
In eager an update never moves a tensor, so here the result is given the strides that it had.

https://github.com/pytorch/pytorch/issues/133512
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._python_dispatch import TorchDispatchMode

from .._hooks.functionalize import set_value, updated_by, value_of
from .._hooks.marks import relaid, reordered
from .._infra.demo import Demo, ops, rand
from .._infra.edit import Edit, Function
from .._strides.examples import example
from .._strides.formats import passes_on_channels_last
from .._strides.layouts import is_strided, same_layout

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._reshape_alias.default, aten._unsafe_view.default)


class _CopyToView(TorchDispatchMode):
    """torch carries the result back to the base by views, which its strides may not allow."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _RESHAPES and not isinstance(args[0], FunctionalTensor):
            try:
                with disable_proxy_modes_tracing():
                    func(*args)
            except (ValueError, RuntimeError):
                args = reordered(args[0], range(args[0].dim())), *args[1:]
        return func(*args, **kwargs or {})


def _dispatch(
    original: Function, self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    targets = [(t, value_of(t)) for t in updated_by(func, args, kwargs) if is_strided(t)]
    with _CopyToView() if targets else nullcontext():
        result = original(self, func, types, args, kwargs)
    for target, before in targets:
        after = value_of(target)
        resized = example(before.shape) != example(after.shape)
        same_format = passes_on_channels_last(before) == passes_on_channels_last(after)
        if not resized and not (same_format and same_layout(before, after)):
            set_value(target, relaid(after, like=before))
    return result


def install(edit: Edit) -> None:
    edit.wrap(FunctionalTensorMode, "__torch_dispatch__", _dispatch)


def demo(device: str) -> Demo:
    sense = ops().sense
    return Demo(lambda x: sense(x.mul_(2)), [(rand(device, 6, 12)[:, ::2],)])
