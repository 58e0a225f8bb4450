"""The one wrapper of functionalization, which turns each in-place op into a pure one.

For each op, a REDISPATCH rule may make other calls in its place. If none does, the BEFORE rules
run, then torch, then the AFTER rules.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.utils._pytree import tree_map_only

from ...base import record
from ...base.edit import Edit, Function
from .._analysis.updates import track_views, updated_by, value_before_update
from .op_rules import OpRules

Scatter = Callable[[], object]
_NOTHING = nullcontext()


@dataclass(slots=True)
class Call:
    mode: FunctionalTensorMode
    op: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    updated: list[FunctionalTensor]
    old_values: list[torch.Tensor] = field(default_factory=list)  # theirs, for AFTER rules
    result: Any = None  # for AFTER rules
    around: AbstractContextManager[Any] = _NOTHING  # torch runs in this


def redirected(
    call: Call,
    patch: str,
    targets: list[FunctionalTensor],
    stand_in: Callable[[FunctionalTensor, list[Scatter]], torch.Tensor],
) -> Any:
    """Make the call on a stand-in for each target. Its maker lists what carries the write back."""
    if not targets:
        return NotImplemented
    scatters: list[Scatter] = []
    with call.mode:
        stand_ins = {id(target): stand_in(target, scatters) for target in targets}
        args, kwargs = tree_map_only(
            FunctionalTensor, lambda t: stand_ins.get(id(t), t), (call.args, call.kwargs)
        )
        result = call.op(*args, **kwargs)
        for scatter in reversed(scatters):
            scatter()
    record.note_traced(patch, call.op, "writes only the elements of its view")
    back = {id(stand_ins[id(target)]): target for target in targets}
    return tree_map_only(FunctionalTensor, lambda t: back.get(id(t), t), result)


def _dispatch(
    original: Function, self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    call = Call(self, func, args, kwargs or {}, updated_by(func, args, kwargs or {}))
    for redispatch in REDISPATCH.for_op(func):
        if (result := redispatch(call)) is not NotImplemented:
            return result
    for before in BEFORE.for_op(func):
        before(call)
    call.old_values += map(value_before_update, call.updated)
    with call.around:
        result = original(self, func, types, args, kwargs)
    if result is not NotImplemented:
        track_views(func, args, call.kwargs, result)
        call.result = result
        for after in AFTER.for_op(func):
            after(call)
    return result


def _hook(edit: Edit) -> None:
    edit.need(torch, "_functionalize_replace", "_functionalize_commit_update", "_sync")
    edit.wrap(FunctionalTensorMode, "__torch_dispatch__", _dispatch)


# Each rule is given the Call.
REDISPATCH = OpRules(_hook)  # it returns the result, or NotImplemented
BEFORE = OpRules(_hook)
AFTER = OpRules(_hook)
