"""Gives the result of a fake op the strides that its rule says."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map

from ...base import record
from ...base.edit import Function
from ...base.examples import example
from ...base.formats import has_format, in_words, passes_on_channels_last
from ...base.layouts import dense, is_strided, same_layout
from ...base.operators import per_op
from .._hooks.fakes import corrected
from .._restride.copies import Why
from ._layouts import Call
from ._table import NAMES, rule_for
from ._units import with_eagers_unit_strides

Relay = Callable[[Tensor, Sequence[int]], Tensor]


def why(op: Any, order: Sequence[int]) -> Why:
    return Why("aten.rules", op, f"is traced {in_words(order)}, as in eager")


def has_order(value: Any) -> bool:
    return is_strided(value) and (value.dim() > 1 or example(value.stride()) == [0])


def by_rule(op: Any, args: Any, kwargs: Any, results: Any, relay: Relay) -> Any:
    call = Call(op, args, kwargs)
    rule = rule_for(op._name, call.device)
    if rule is None or not all(map(is_strided, call.tensors)):
        return results

    def mend(result: Any) -> Any:
        order = rule(call, result) if has_order(result) else None
        return result if order is None or has_format(result, order) else relay(result, order)

    return tree_map(mend, results)


@per_op
def _outs_of(op: Any) -> list[str]:
    return [a.name for a in op._schema.arguments if a.is_out] if op.namespace == "aten" else []


@contextmanager
def _outs_kept(mode: Any, op: Any, kwargs: Any) -> Iterator[None]:
    """Some fakes give an `out=` other strides, though it needs no resizing."""
    outs = filter(is_strided, map(kwargs.get, _outs_of(op)))
    before = [(out, out.shape, out.stride()) for out in outs]
    yield
    for out, shape, stride in before:
        if example(out.shape) == example(shape) and example(out.stride()) != example(stride):
            with mode:
                out.as_strided_(shape, stride)
            record.note_traced("aten.rules", op, "leaves its out= argument its strides")


def _can_be_told_apart(a: Tensor, b: Tensor) -> bool:
    return not same_layout(a, b) or passes_on_channels_last(a) != passes_on_channels_last(b)


def dispatch(original: Function, self: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    def relay(result: Tensor, order: Sequence[int]) -> Tensor:
        with self:
            fake = result.new_empty_strided(result.shape, dense(result.shape, order))
        return corrected(fake, *why(func, order))

    if kwargs and isinstance(func, OpOverload) and _outs_of(func):
        with _outs_kept(self, func, kwargs):
            return original(self, func, types, args, kwargs)
    results = original(self, func, types, args, kwargs)
    mended = with_eagers_unit_strides(self, func, args, kwargs, results)
    if mended is not results and _can_be_told_apart(mended, results):
        corrected(mended, "aten.rules", func, "passes on the layout that it does in eager")
    results = mended
    if getattr(func, "_name", None) in NAMES:
        return by_rule(func, args, kwargs, results, relay)
    return results
