"""Lets Inductor put strides in order when they hold a symbolic size.

It sorts strides by comparing them, or by their hints, and both raise for a size that depends
on the data. An order only chooses between layouts that are all correct, so a guess will do.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.sizevars import SizeVarAllocator
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ...base import compat, record
from ...base.edit import Edit, Function, SeamError
from ...base.examples import evaluate, example, is_unbacked


def guess(expr: Any) -> int:
    return evaluate(expr, V.graph.sizevars.shape_env)


class _Thread(threading.local):
    patch: str | None = None  # that which has asked for guesses


_thread = _Thread()


def _guessed(patch: str, exprs: list[Any]) -> tuple[int, ...]:
    if free_unbacked_symbols(exprs):
        what = "guesses a data-dependent size where the lowering only wants a hint"
        record.note(patch, V.graph.current_node, what)
    return tuple(map(guess, exprs))


def _hint(original: Function, self: Any, expr: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _thread.patch is None:
        return original(self, expr, *args, **kwargs)
    return _guessed(_thread.patch, [expr])[0]


def _hints(original: Function, self: Any, exprs: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _thread.patch is None:
        return original(self, exprs, *args, **kwargs)
    return _guessed(_thread.patch, list(exprs))


def need_guessing(edit: Edit) -> None:
    one, many = compat.hint_methods(SizeVarAllocator)
    if not (one and many):
        raise SeamError("SizeVarAllocator has none of the known methods for size hints")
    for name in (*one, *many):
        edit.wrap(SizeVarAllocator, name, _hint if name in one else _hints)


@contextmanager
def guessing(patch: str) -> Iterator[None]:
    """Within the block, this thread's requests for a hint are answered with a guess."""
    before, _thread.patch = _thread.patch, patch
    try:
        yield
    finally:
        _thread.patch = before


def _fill_order(original: Function, seq: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    if is_unbacked(seq):
        return original(example(seq))
    if not any(isinstance(s, torch.SymInt) for s in seq) and free_unbacked_symbols(list(seq)):
        return original([guess(s) for s in seq])
    try:
        return original(seq, *args, **kwargs)
    except TypeError:  # sympy cannot tell which is the larger at every size, as of 2 and 2 * n - 2
        return original([guess(s) for s in seq])


def _same_ordered(original: Function, sizes: Sequence[Any], stride: Sequence[Any]) -> Any:
    unbacked = free_unbacked_symbols(list(stride))
    return original(sizes, [guess(s) for s in stride] if unbacked else stride)


def install(edit: Edit) -> None:
    edit.wrap(ir, "get_fill_order", _fill_order)
    edit.wrap(ir.FlexibleLayout, "same_ordered", _same_ordered)
