"""A view that merges dimensions of a slice or a transpose raises, if a size depends on the data.

A contiguous tensor's strides hold `Max(1, n)` where its sizes hold `n`, so torch cannot tell that
one dimension runs on from the next. `view` then raises, or asserts that the tensor is empty, and
`reshape` copies where eager does not. The two differ only for an empty tensor, which any strides
fit, so here they count as equal.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import sympy
from torch import SymInt, Tensor
from torch._subclasses import fake_impls
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._sympy.functions import Max

from ...base import record
from ...base.edit import Edit, Function
from ...base.examples import is_unbacked
from .._analysis.bounds import proven
from .._infra.demo import Demo, masks, rand


def _plain_sizes(expr: Any, elements: Any) -> dict[Any, Any]:
    """`n` for each `Max(1, n)` whose `n` is a factor of the number of elements."""
    sizes = {each: each.args[1] for each in expr.atoms(Max) if each.args[:-1] == (1,)}
    return {each: n for each, n in sizes.items() if sympy.div(elements, n)[1] == 0}


def _tell() -> None:
    record.note_traced("view.merged_dims", "a view", "merges dimensions of a data-dependent size")


def _guard_or_true(original: Function, self: SymNode, file: str, line: int) -> bool:
    """ATen's `reshape` asks whether a stride differs from the span of the dimensions within it."""
    if file.endswith("TensorUtils.cpp") and self.hint is None and isinstance(self.expr, sympy.Ne):
        stride, span = self.expr.args
        if sympy.expand((stride - span).xreplace(_plain_sizes(self.expr, span))) == 0:
            _tell()
            return False
    return original(self, file, line)


def _unless_empty(*lists: Sequence[Any]) -> list[list[Any]]:
    """A shape, its strides and a new shape. A size like that of `x[-1:]` is then 1."""
    nodes = [n.node for each in lists for n in each if is_unbacked([n])]
    env, sizes = nodes[0].shape_env, [n.node.expr if type(n) is SymInt else n for n in lists[0]]
    plain = _plain_sizes(sympy.Tuple(*(node.expr for node in nodes)), math.prod(sizes))
    ones = {n: sympy.S.One for n in sizes if type(n) is not int and proven(n <= 1, env)}

    def known(n: SymInt) -> Any:
        return env.create_symintnode(n.node.expr.xreplace(plain).xreplace(ones), hint=None)

    return [[known(n) if is_unbacked([n]) else n for n in each] for each in lists]


def _compute_stride(
    original: Function,
    old_shape: Any,
    old_stride: Any,
    new_shape: Any,
    size_oblivious: bool = False,
) -> Any:
    """Inductor allows for open questions only if a size is unbacked, not if only a stride is."""
    try:
        found = original(old_shape, old_stride, new_shape, size_oblivious)
    except GuardOnDataDependentSymNode:
        if not record.thread.in_inductor:
            raise
        found = None
    if found is None and is_unbacked([*old_shape, *old_stride]):
        found = original(*_unless_empty(old_shape, old_stride, new_shape), True)
        if found is not None:
            _tell()
    return found


def install(edit: Edit) -> None:
    edit.wrap(SymNode, "guard_or_true", _guard_or_true)
    edit.wrap(fake_impls, "_compute_stride", _compute_stride)


SYMPTOM = "crash: Could not guard on data-dependent expression | u0 >= 1"


def demo(device: str) -> Demo:
    def fn(x: Tensor, keep: Tensor) -> Tensor:
        points = x[keep]
        return (points[:, None] - points)[..., 0].view(-1).sin()

    return Demo(fn, [(rand(device, 6, 3), keep) for keep in masks(device, 6, 4, 0)])
