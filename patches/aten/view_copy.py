"""`view_copy` fails to trace for a tensor that cannot be viewed in the new shape.

Eager reshapes it. The decomposition asks for a view.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._subclasses import fake_impls
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from ...base import record
from ...base.edit import Edit, Function
from .._hooks.functionalize import REDISPATCH, Call
from .._hooks.op_rules import OpRule, one_of
from .._infra.demo import Demo, rand

aten = torch.ops.aten


def _redispatch(call: Call) -> Any:
    x, size = call.args
    with call.mode:
        try:
            with disable_proxy_modes_tracing():
                x.view(size)
        except (ValueError, RuntimeError):
            record.note_traced("aten.view_copy", call.op, "copies first, as in eager")
            return x.clone(memory_format=torch.contiguous_format).view(size)
    return NotImplemented


def _fake(original: Function, fake_mode: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """On torch 2.11 the fake asks for a view too."""
    try:
        return original(fake_mode, func, *args, **kwargs)
    except ValueError:
        with fake_mode:
            plain = args[0].new_empty(args[0].shape)
        return original(fake_mode, func, plain, *args[1:], **kwargs)


def install(edit: Edit) -> None:
    edit.wrap(fake_impls.op_implementations_dict, aten.view_copy.default, _fake)
    edit.register(REDISPATCH, OpRule(one_of(aten.view_copy.default), _redispatch))


SYMPTOM = "crash: Cannot view a tensor with shape"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        return torch.view_copy(x, (15,))

    return Demo(fn, [(rand(device, 3).expand(5, 3),)])
