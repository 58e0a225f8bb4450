"""A slice of a slice, as in `x[1:][1:]`, fails to lower if the size depends on the data.

The first leaves `n - Min(1, n)` rows. Later lowerings and fakes ask whether that, or an index that
is clamped to it, is negative, and torch cannot tell. Here the answer is proven case by case.
"""

from __future__ import annotations

from typing import Any

import sympy
from torch import Tensor
from torch._inductor import ir
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

from ...base import record
from ...base.edit import Edit, Function
from .._analysis.bounds import CHOICES, proven
from .._infra.demo import Demo, masks, rand


def _evaluate(original: Function, self: ShapeEnv, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(self, orig_expr, *args, **kwargs)
    except GuardOnDataDependentSymNode:
        if (answer := proven(orig_expr, self)) is None:
            raise
    record.note("view.nested_slices", "a slice", "has a size whose bounds are proven")
    return sympy.sympify(answer)


def _normalize(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """torch's `Min` can leave a `Max(0, 1)` in its arguments, and later cannot compare that."""

    def is_unfolded(expr: Any) -> bool:
        return isinstance(expr, CHOICES) and expr.is_number

    def folded(end: Any) -> Any:
        if not isinstance(end, sympy.Expr) or end.is_Atom:
            return end
        return end.replace(is_unfolded, lambda expr: expr.func(*expr.args))

    return tuple(map(folded, original(*args, **kwargs)))


def install(edit: Edit) -> None:
    edit.wrap(ir.SliceView, "normalize_start_end", _normalize)
    edit.need(ShapeEnv, "_maybe_evaluate_static")
    edit.wrap(ShapeEnv, "_evaluate_expr", _evaluate)


SYMPTOM = "crash: Could not guard on data-dependent expression"


def demo(device: str) -> Demo:
    def fn(x: Tensor, keep: Tensor) -> Tensor:
        return x[keep][1:][1:].sin()

    return Demo(fn, [(rand(device, 6, 3), keep) for keep in masks(device, 6, 4, 1)])
