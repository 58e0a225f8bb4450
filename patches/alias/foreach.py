"""An in-place foreach op whose tensors overlap, as a tied weight does, loses updates.

Eager takes them in turn, and the trace computes all from their old values. Here such a call is
made a tensor at a time. Nor does the trace tell autograd of such an update, so that a view keeps
its old gradient. Here it does.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.variables import ListVariable, TorchInGraphFunctionVariable
from torch._dynamo.variables.lists import BaseListVariable

from ...base import record
from ...base.edit import Edit, Function
from ...base.layouts import stored, window_of
from ...base.overlap import meeting
from .._analysis.updates import base_of, has_views
from .._hooks.functionalize import AFTER, REDISPATCH, Call
from .._hooks.op_rules import OpRule, writes
from .._infra.demo import Demo, rand
from ._sharing import storage_of

_WHAT = "takes its overlapping tensors in turn"


def _depend(users: list[tuple[int, Tensor]], written: set[int]) -> bool:
    """Of one base's views, each with its turn. With symbolic sizes, any two may meet."""
    if len({turn for turn, _ in users}) < 2 or not any(id(x) in written for _, x in users):
        return False
    if any(x._has_symbolic_sizes_strides for _, x in users):
        return True
    pairs = ((users[n], users[m]) for n, m in meeting([window_of(x) for _, x in users]))
    return any(a != b and written & {id(x), id(y)} for (a, x), (b, y) in pairs)


def _are_tied(lists: list[Any], written: Sequence[Any], base: Callable[[Any], int]) -> bool:
    by_base = collections.defaultdict(list)
    for turn, given in (pair for each in lists for pair in enumerate(each)):
        for x in stored([given]):
            by_base[base(x)].append((turn, x))
    ids = set(map(id, stored(written)))
    return any(_depend(users, ids) for users in by_base.values())


def _is_foreach_update(op: Any) -> bool:
    return bool(writes(op)) and op._opname.startswith("_foreach_")


def _redispatch(call: Call) -> Any:
    if len(call.updated) < 2:
        return NotImplemented
    lists = [each for each in call.args if isinstance(each, (list, tuple))]
    if not _are_tied(lists, call.updated, lambda x: id(base_of(x))):
        return NotImplemented
    record.note_traced("alias.foreach", call.op, _WHAT)
    with call.mode:
        for n in range(len(call.updated)):
            args = (x[n : n + 1] if isinstance(x, (list, tuple)) else x for x in call.args)
            call.op(*args, **call.kwargs)
    return None


def _count_update(call: Call) -> None:
    if call.updated and torch.is_grad_enabled():
        torch.autograd.graph.increment_version(call.updated)
        if any(x.requires_grad and has_views(x) for x in call.updated):
            record.note_traced("alias.foreach", call.op, "renews the gradients of views")


def _lerp(original: Function, handled: Any, tx: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo may make two foreach ops of it, of which the first reads all the old values."""
    if len(args) != 3 or kwargs or not all(isinstance(x, BaseListVariable) for x in args[:2]):
        return original(handled, tx, *args, **kwargs)
    starts, ends = ([_fake_of(x) for x in each.items] for each in args[:2])
    if isinstance(args[2], BaseListVariable) or not _are_tied([starts, ends], starts, storage_of):
        return original(handled, tx, *args, **kwargs)
    record.note("alias.foreach", torch._foreach_lerp_, _WHAT)
    for pair in zip(args[0].items, args[1].items, strict=True):
        result = handled.call_function(tx, [*(ListVariable([x]) for x in pair), args[2]], {})
    return args[0] if isinstance(result, BaseListVariable) else result


def _fake_of(variable: Any) -> Any:
    return variable.as_proxy().node.meta.get("example_value")


def install(edit: Edit) -> None:
    handlers = TorchInGraphFunctionVariable._get_handlers()
    if torch._foreach_lerp_ in handlers:
        edit.wrap(handlers, torch._foreach_lerp_, _lerp)
    edit.register(REDISPATCH, OpRule(_is_foreach_update, _redispatch))
    edit.register(AFTER, OpRule(_is_foreach_update, _count_update))


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(weight: Tensor, steps: Tensor) -> Tensor:
        torch._foreach_add_([weight, weight], list(steps))
        return weight * 2

    return Demo(fn, [(rand(device, 4), rand(device, 2, 4))])
