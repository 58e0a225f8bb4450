"""Lets Inductor put strides in order when they hold a symbolic size.

It sorts strides by comparing them, or by their hints, and both raise for a size that depends
on the data. An order only chooses between layouts that are all correct, so a guess will do.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.sizevars import SizeVarAllocator
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from .._infra import compat
from .._infra.edit import Edit, Function, SeamError
from .._strides.examples import evaluate, example, is_unbacked


def guess(expr: Any) -> int:
    return evaluate(expr, V.graph.sizevars.shape_env)


def need_guessing(edit: Edit) -> None:
    if not all(compat.hint_methods(SizeVarAllocator)):
        raise SeamError("SizeVarAllocator has none of the known methods for size hints")


@contextmanager
def guessing() -> Iterator[None]:
    """Within the block, the graph being lowered answers a request for a hint with a guess."""
    sizevars = V.graph.sizevars
    one, many = compat.hint_methods(sizevars)
    edit = Edit()
    for name in one:
        edit.replace(sizevars, name, guess)
    for name in many:
        edit.replace(sizevars, name, lambda exprs, **_: tuple(map(guess, exprs)))
    with edit:
        yield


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
