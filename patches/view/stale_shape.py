"""After `x.t_()`, `unsqueeze_` or `as_strided_`, `x.shape` and `x.stride()` give the old numbers.

Dynamo keeps them in each variable that stands for the tensor, and makes a new variable for the op's
result. Here the older ones take its numbers.

https://github.com/pytorch/pytorch/issues/185888
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._dynamo.variables.tensor import TensorVariable

from ...base import record
from ...base.edit import Edit, Function
from .._infra.demo import Demo, rand

_KEPT = ("ndim", "_size", "stride", "is_contiguous")
_VARIABLES = "strideguard_variables"  # on a tracer, by the id of their fake


def _init(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    fake = self.proxy.node.meta.get("example_value")
    if not isinstance(fake, Tensor):
        return
    by_fake = vars(self.proxy.tracer).setdefault(_VARIABLES, {})
    _, before, variables = by_fake.get(id(fake), (fake, None, []))
    layout = None if fake.is_nested or fake.layout != torch.strided else _layout(fake)
    if variables and layout != before:
        for older in variables:
            vars(older).update({name: getattr(self, name) for name in _KEPT})
        record.note("view.stale_shape", self.proxy.node, "changes the shape under every name")
    by_fake[id(fake)] = fake, layout, [*variables, self]


def _layout(fake: Tensor) -> object:
    """To be compared without a guard."""
    numbers = (*fake.shape, *fake.stride())
    return [n.node.expr if isinstance(n, torch.SymInt) else n for n in numbers]


def install(edit: Edit) -> None:
    edit.need(TensorVariable, "proxy", *_KEPT)
    edit.wrap(TensorVariable, "__init__", _init)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        y = x + 1
        y.contiguous().t_()
        return y * y.size(0)

    return Demo(fn, [(rand(device, 2, 5),)])
