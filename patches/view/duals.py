"""`jvp` and `jacfwd` raise on a slice, and on any view whose sizes are dynamic.

Forward-mode autograd gives a tangent the strides, offset and storage size of its primal, and
asserts that their views still agree. The op that makes such a tangent cannot take a symbolic
offset, and its cached fake forgets the offset and the storage. And an update gives the trace's
tensor another storage, where eager's keeps its size.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ...base.edit import Edit
from ...base.layouts import is_slice, is_strided, storage_length
from .._analysis.updates import base_of, value_of
from .._hooks.fakes import FAKE, corrected, need_correcting
from .._hooks.functionalize import AFTER, REDISPATCH, Call
from .._hooks.op_rules import OpRule, one_of
from .._infra.demo import Demo, rand

_LIKE_PRIMAL = torch.ops.aten._new_zeros_with_same_feature_meta.default
_SAME_ROOM = torch.ops.aten._has_same_storage_numel.default
_ROOM = "_strideguard_room"


def _fake(mode: FakeTensorMode, func: Any, args: Any, kwargs: Any) -> Any:
    if not is_strided(primal := args[1]):
        return NotImplemented
    if not (primal._has_symbolic_sizes_strides or is_slice(primal)):
        return NotImplemented
    batch = args[0].shape[: kwargs.get("self_num_batch_dims", 0)]
    with mode:
        memory = primal.new_empty([*batch, storage_length(primal)])
        size, stride = (*batch, *primal.shape), (*memory.stride()[:-1], *primal.stride())
        tangent = memory.as_strided(size, stride, primal.storage_offset()).detach()
    return corrected(tangent, "view.duals", func, "lies in its storage as the primal does")


def _room(x: FunctionalTensor) -> Any:
    """How many bytes its storage had when it was first asked, as in eager it still has."""
    base = base_of(x)
    if not hasattr(base, _ROOM):
        setattr(base, _ROOM, value_of(x).untyped_storage().nbytes())
    return getattr(base, _ROOM)


def _compare(call: Call) -> Any:
    if not all(isinstance(x, FunctionalTensor) for x in call.args):
        return NotImplemented
    rooms = [(_room(x), x.itemsize) for x in call.args]
    with disable_proxy_modes_tracing():
        return guard_or_false(operator.eq(*(room // itemsize for room, itemsize in rooms)))


def _remember(call: Call) -> None:
    _room(call.result)  # before the tangent is copied into it


def install(edit: Edit) -> None:
    need_correcting(edit)
    edit.register(REDISPATCH, OpRule(one_of(_SAME_ROOM), _compare))
    edit.register(AFTER, OpRule(one_of(_LIKE_PRIMAL), _remember))
    edit.register(FAKE, OpRule(one_of(_LIKE_PRIMAL), _fake))


SYMPTOM = "crash: tangent have the same layout as primal | !dynamicLayerStack.empty()"


def demo(device: str) -> Demo:
    def fn(x: Tensor, tangent: Tensor) -> Any:
        return torch.func.jvp(lambda a: a[:, :-1].sin(), (x,), (tangent,))

    return Demo(fn, [(rand(device, 5, 5)[1:], rand(device, 4, 5))])
