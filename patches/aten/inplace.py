"""After an in-place update, a tensor has other strides in the trace than in eager.

The trace replaces `x.op_()` by `op(x)`, whose result has no gaps, and for many ops is contiguous.
In eager an update never moves a tensor, so here the result is given the strides that it had,
and an input its storage offset.

https://github.com/pytorch/pytorch/issues/133512
"""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._python_dispatch import TorchDispatchMode

from ...base.edit import Edit
from ...base.examples import example
from ...base.formats import passes_on_channels_last
from ...base.layouts import is_strided, same_layout, same_place
from .._analysis.updates import base_of, set_value, steps_to, value_of
from .._hooks.fakes import need_correcting
from .._hooks.functionalize import AFTER, BEFORE, Call
from .._hooks.op_rules import OpRule, writes
from .._infra.demo import Demo, ops, rand
from .._restride.copies import Why, relaid, reordered

aten = torch.ops.aten
_NAME = "aten.inplace"
_FIRST = "_strideguard_first_value"
_RESHAPES = (aten.view.default, aten._reshape_alias.default, aten._unsafe_view.default)


class _CopyToView(TorchDispatchMode):
    """torch carries the result back to the base by views, which its strides may not allow."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _RESHAPES and not isinstance(args[0], FunctionalTensor):
            try:
                with disable_proxy_modes_tracing():
                    func(*args)
            except (ValueError, RuntimeError):
                why = Why(_NAME, func, "carries an update back to its base")
                args = reordered(args[0], range(args[0].dim()), why), *args[1:]
        return func(*args, **kwargs or {})


def _allow_views(call: Call) -> None:
    if any(is_strided(tensor) and steps_to(tensor) for tensor in call.updated):
        call.around = _CopyToView()


def _has_offset(x: Any) -> bool:
    return is_strided(x) and example([x.storage_offset()]) != [0]


def _bases(call: Call) -> list[FunctionalTensor]:
    return [base_of(tensor) for tensor in call.updated if steps_to(tensor)]


def _remember_offsets(call: Call) -> None:
    for base in _bases(call):
        if _has_offset(base) and not hasattr(base, _FIRST) and _has_offset(value := value_of(base)):
            setattr(base, _FIRST, value)


def _keep_the_bases_offset(call: Call) -> None:
    """The way back from a view loses it, unless that is by a scatter."""
    for base in (base for base in _bases(call) if hasattr(base, _FIRST)):
        first, now = getattr(base, _FIRST), value_of(base)
        if not _has_offset(now) and example(first.shape) == example(now.shape):
            why = Why(_NAME, call.op, "leaves the tensor its offset")
            set_value(base, relaid(now, first, why, True))
            for view in call.updated:
                torch._sync(view)  # a view of it would be cut from the value without the offset


def _lie_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Of two tensors of one shape."""
    return example(a.stride()) == example(b.stride()) or (
        same_layout(a, b) and passes_on_channels_last(a) == passes_on_channels_last(b)
    )


def _keep_strides(call: Call) -> None:
    for target, before in zip(call.updated, call.old_values, strict=True):
        after = value_of(target)
        if not is_strided(target) or example(before.shape) != example(after.shape):
            continue
        # A view gets its offset back from its base.
        has_offset = not steps_to(target) and _has_offset(before)
        if (has_offset and not same_place(before, after)) or not _lie_alike(before, after):
            why = Why(_NAME, call.op, "leaves the tensor its strides")
            set_value(target, relaid(after, before, why, has_offset))


def install(edit: Edit) -> None:
    need_correcting(edit)
    edit.register(BEFORE, OpRule(writes, _allow_views))
    edit.register(BEFORE, OpRule(writes, _remember_offsets))
    edit.register(AFTER, OpRule(writes, _keep_strides))
    edit.register(AFTER, OpRule(writes, _keep_the_bases_offset))


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    sense = ops().sense
    return Demo(lambda x: sense(x.mul_(2)), [(rand(device, 6, 12)[:, ::2],)])
