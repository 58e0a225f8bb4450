"""Proves bounds on sizes that hold `Min` and `Max`, as those of slices do.

torch bounds each term of a sum by itself, and so cannot tell that `n - Min(1, n)` is at least 0.
"""

from __future__ import annotations

from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import FloorDiv, Max, Min

_MINIMA = (Min, sympy.Min)
CHOICES = (*_MINIMA, Max, sympy.Max)
_MOST_CHOICES = 12  # each may double the cases


def _is_known(expr: Any, env: ShapeEnv) -> bool:
    return bool(expr >= 0 if expr.is_Integer else env._maybe_evaluate_static(sympy.Ge(expr, 0)))


def is_not_negative(expr: Any, env: ShapeEnv) -> bool:
    """A sum with a minimum in it is the minimum of sums, or their maximum if it is taken away."""
    if _is_known(expr := sympy.expand(expr), env):
        return True
    if isinstance(expr, FloorDiv):
        return all(is_not_negative(arg, env) for arg in expr.args)
    for term in sympy.Add.make_args(expr) if len(expr.atoms(*CHOICES)) <= _MOST_CHOICES else ():
        for choice in sympy.Mul.make_args(term):
            factor = term / choice
            is_choice = isinstance(choice, CHOICES)
            if is_choice and ((is_added := _is_known(factor, env)) or _is_known(-factor, env)):
                each = (is_not_negative(expr - term + factor * arg, env) for arg in choice.args)
                return all(each) if isinstance(choice, _MINIMA) == is_added else any(each)
    return False


def proven(question: Any, env: ShapeEnv) -> bool | None:
    """The answer to an inequality of ints, if it is the same at every size."""
    is_order = getattr(question, "rel_op", None) in ("<", "<=", ">", ">=")
    if not (is_order and question.has(*CHOICES) and (question.gts - question.lts).is_integer):
        return None
    room = question.gts - question.lts - int(question.rel_op in ("<", ">"))
    if is_not_negative(room, env):
        return True
    return False if is_not_negative(-room - 1, env) else None
