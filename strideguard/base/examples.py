"""Symbolic sizes and strides at the example's values."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import SymInt

from . import compat

# Stands in for an unbacked size where only the order of strides matters.
LARGE = 8192
_DIFFERENCES = "strideguard_differences"  # on a ShapeEnv: those that have been evaluated
_MOST_MOVES = 40


def is_unbacked(values: Iterable[Any]) -> bool:
    """Whether any of these ints depends on the data."""
    return any([v.node.hint is None for v in values if type(v) is SymInt])


def has_unbacked(tensor: torch.Tensor) -> bool:
    return tensor._has_symbolic_sizes_strides and is_unbacked((*tensor.shape, *tensor.stride()))


def evaluate(expr: Any, shape_env: Any, guess: int = LARGE) -> int:
    """A sympy expression at the example's sizes, with a typical value for each unbacked symbol."""
    if isinstance(expr, int):
        return expr
    known = compat.backed_hints(shape_env)
    expr = shape_env.replace(expr)
    differences = vars(shape_env).setdefault(_DIFFERENCES, {})
    for difference in differences_in(expr):
        hints = {symbol: known[symbol] for symbol in difference.free_symbols if symbol in known}
        differences.setdefault(difference, difference.xreplace(hints))
    typical = _typical(tuple(differences.values()), guess)
    return _at(expr, tuple((s, known.get(s, typical.get(s, guess))) for s in expr.free_symbols))


@functools.lru_cache(maxsize=4096)
def differences_in(expr: Any) -> tuple[Any, ...]:
    """Its sums that take an unbacked size away from something, as `last - first` does."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    inner = (each for arg in expr.args for each in differences_in(arg))
    taken = [term for term in expr.args if expr.is_Add and term.could_extract_minus_sign()]
    is_difference = len(taken) < len(expr.args) and free_unbacked_symbols(taken)
    return (*inner, expr) if is_difference else (*inner,)


@functools.lru_cache(maxsize=256)
def _typical(differences: tuple[Any, ...], guess: int) -> dict[Any, int]:
    """Values at which no difference is 0, 1 or negative, for symbols that cannot all be `guess`.

    What is added grows, and where nothing is, what is taken away shrinks. A difference that would
    spoil an earlier one is no size, and is left as it comes.
    """

    def is_short(difference: Any, values: dict[Any, int]) -> bool:
        at = tuple((symbol, values.get(symbol, guess)) for symbol in difference.free_symbols)
        return _at(difference, at) < 2

    settled: dict[Any, int] = {}
    kept: list[Any] = []
    for difference in differences:
        values = dict(settled)
        for _ in range(_MOST_MOVES):
            short = next((each for each in (difference, *kept) if is_short(each, values)), None)
            if short is None:
                settled = values
                kept.append(difference)
                break
            taken = {
                s
                for term in short.args
                if term.could_extract_minus_sign()
                for s in term.free_symbols
            }
            for symbol in (added := short.free_symbols - taken) or taken:
                now = values.get(symbol, guess)
                values[symbol] = now * 3 if added else now * 2 // 3
    return settled


@functools.lru_cache(maxsize=4096)
def _at(expr: Any, values: tuple[tuple[Any, int], ...]) -> int:
    value = expr.subs(dict(values))
    return bool(value) if value.is_Boolean else int(value)


def example(values: Iterable[Any], guess: int = LARGE) -> list[int]:
    """Ints and SymInts as plain ints: see `evaluate`."""
    return [_example(v, guess) if type(v) is SymInt else v for v in values]


def _example(value: SymInt, guess: int) -> int:
    node = value.node
    return evaluate(node.expr, node.shape_env, guess) if node.hint is None else node.hint
