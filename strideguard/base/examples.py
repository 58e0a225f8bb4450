"""Symbolic sizes and strides at the example's values."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch

from . import compat

# Stands in for an unbacked size where only the order of strides matters.
LARGE = 8192


def is_unbacked(values: Iterable[Any]) -> bool:
    """Whether any of these ints depends on the data."""
    return any([v.node.hint is None for v in values if type(v) is torch.SymInt])


def has_unbacked(tensor: torch.Tensor) -> bool:
    return tensor._has_symbolic_sizes_strides and is_unbacked((*tensor.shape, *tensor.stride()))


def evaluate(expr: Any, shape_env: Any, guess: int = LARGE) -> int:
    """A sympy expression at the example's sizes, with `guess` for each unbacked symbol."""
    if isinstance(expr, int):
        return expr
    known = compat.backed_hints(shape_env)
    expr = shape_env.replace(expr)
    return _at(expr, tuple((symbol, known.get(symbol, guess)) for symbol in expr.free_symbols))


@functools.lru_cache(maxsize=4096)
def _at(expr: Any, values: tuple[tuple[Any, int], ...]) -> int:
    value = expr.subs(dict(values))
    return bool(value) if value.is_Boolean else int(value)


def example(values: Iterable[Any], guess: int = LARGE) -> list[int]:
    """Ints and SymInts as plain ints: see `evaluate`."""
    return [_example(v, guess) if type(v) is torch.SymInt else v for v in values]


def _example(value: torch.SymInt, guess: int) -> int:
    node = value.node
    return evaluate(node.expr, node.shape_env, guess) if node.hint is None else node.hint
