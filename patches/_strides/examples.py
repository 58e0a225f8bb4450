"""Symbolic sizes and strides at the example's values."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch

from .._infra import compat

# Stands in for an unbacked size where only the order of strides matters.
LARGE = 8192


def is_unbacked(values: Iterable[Any]) -> bool:
    """Whether any of these ints depends on the data."""
    return any(isinstance(v, torch.SymInt) and v.node.hint is None for v in values)


def has_unbacked(tensor: torch.Tensor) -> bool:
    return is_unbacked((*tensor.shape, *tensor.stride()))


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

    def one(value: Any) -> int:
        if not isinstance(value, torch.SymInt):
            return value
        node = value.node
        return evaluate(node.expr, node.shape_env, guess) if node.hint is None else node.hint

    return [one(value) for value in values]
