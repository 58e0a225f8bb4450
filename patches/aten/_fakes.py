"""Gives the result of a fake op the strides that its rule says."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from .._hooks.fakes import corrected
from .._hooks.marks import Why
from .._infra.edit import Function
from .._strides.examples import example
from .._strides.formats import has_format, in_words, passes_on_channels_last
from .._strides.layouts import dense, is_strided, same_layout
from ._layouts import Call
from ._table import ANY_DEVICE, CPU_ONLY
from ._units import with_eagers_unit_strides

Relay = Callable[[Tensor, Sequence[int]], Tensor]
_SORTS = (torch.ops.aten.sort.values, torch.ops.aten.sort.values_stable)
RULES = {f"aten::{name}": rule for name, rule in {**ANY_DEVICE, **CPU_ONLY}.items()}


def why(op: Any, order: Sequence[int]) -> Why:
    return Why("aten.rules", op, f"is traced {in_words(order)}, as in eager")


def has_order(value: Any) -> bool:
    return is_strided(value) and (value.dim() > 1 or example(value.stride()) == [0])


def by_rule(op: Any, args: Any, kwargs: Any, results: Any, relay: Relay) -> Any:
    call = Call(op, args, kwargs)
    on_cpu = all(tensor.device.type == "cpu" for tensor in call.tensors)
    if not all(map(is_strided, call.tensors)) or not (on_cpu or op._name[6:] in ANY_DEVICE):
        return results

    def mend(result: Any) -> Any:
        order = RULES[op._name](call, result) if has_order(result) else None
        return result if order is None or has_format(result, order) else relay(result, order)

    return tree_map(mend, results)


def _sorted_into(sort: Function, x: Tensor, kwargs: Any) -> tuple[Tensor, ...]:
    """torch's fake gives an `out=` the input's strides, even one that needs no resizing."""
    outs = {name: kwargs[name] for name in ("values", "indices")}
    fitting = (name for name, out in outs.items() if example(out.shape) == example(x.shape))
    with x.fake_mode:  # type: ignore[attr-defined]
        stand_ins = {name: outs[name].new_empty(0) for name in fitting}
    sort(kwargs | stand_ins)
    return tuple(outs.values())


def _can_be_told_apart(a: Tensor, b: Tensor) -> bool:
    return not same_layout(a, b) or passes_on_channels_last(a) != passes_on_channels_last(b)


def dispatch(original: Function, self: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    def relay(result: Tensor, order: Sequence[int]) -> Tensor:
        with self:
            fake = result.new_empty_strided(result.shape, dense(result.shape, order))
        return corrected(fake, *why(func, order))

    if func in _SORTS:
        return _sorted_into(partial(original, self, func, types, args), args[0], kwargs)
    results = original(self, func, types, args, kwargs)
    mended = with_eagers_unit_strides(self, func, args, kwargs, results)
    if mended is not results and _can_be_told_apart(mended, results):
        corrected(mended, "aten.rules", func, "passes on the layout that it does in eager")
    results = mended
    if getattr(func, "_name", None) in RULES:
        return by_rule(func, args, kwargs, results, relay)
    return results
