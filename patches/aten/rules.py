"""After some built-in ops a valid `.view` fails to trace, and a custom op gets another layout.

The op's fake rule, or the decomposition that Inductor traces in its place, gives other strides
than its kernel. Here a fake follows the op's rule in `_table`, and a decomposition follows
the fake.

https://github.com/pytorch/pytorch/issues/198364
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import proxy_tensor

from ...base.edit import Edit
from .._hooks.fakes import need_correcting
from .._infra.composite import wrap_composite
from .._infra.demo import Demo, ops, rand
from . import _decompositions as decompositions
from . import _fakes as fakes
from ._table import ANY_DEVICE, BY_DEVICE


def install(edit: Edit) -> None:
    edit.need(torch._prims_common, "are_strides_like_channels_last_or_false")
    need_correcting(edit)
    edit.wrap(FakeTensorMode, "_dispatch_impl", fakes.dispatch)
    edit.wrap(proxy_tensor, "maybe_handle_decomp", decompositions.traced)
    for name in (*ANY_DEVICE, *BY_DEVICE):
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        wrap_composite(edit, op, partial(decompositions.early, op))


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    sense = ops().sense

    def fn(x: Tensor, y: Tensor) -> Tensor:
        return sense(torch.xlogy(x, y.abs() + 1))

    return Demo(fn, [(rand(device, 6, 10), rand(device, 10, 6).t())])
