"""`diagonal` fails to lower if one of its two sizes depends on the data, and overruns in a package.

The lowering guards on which is the smaller, and nothing checks a package's guards. Here its length
stays the minimum of both.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._inductor.sizevars import SizeVarAllocator
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import Max, Min

from ...base import record
from ...base.edit import Edit, Function
from .._infra.demo import Demo, masks, rand

aten = torch.ops.aten
_OPS = (aten.diagonal.default, aten.diagonal_copy.default, aten.diagonal_scatter.default)


def _either(choice: Any, original: Function, self: Any, left: Any, right: Any) -> Any:
    node = getattr(V.graph, "current_node", None)
    is_diagonal = getattr(node, "target", None) in _OPS
    if not (is_diagonal and (V.graph.aot_mode or free_unbacked_symbols([left, right]))):
        return original(self, left, right)
    for small, large in ((left, right), (right, left)):
        if self.statically_known_leq(small, large):
            return small if choice is Min else large
    record.note("view.diagonal", node, "has a length that is worked out at run time")
    return choice(left, right)


def install(edit: Edit) -> None:
    edit.wrap(SizeVarAllocator, "evaluate_min", partial(_either, Min))
    edit.wrap(SizeVarAllocator, "evaluate_max", partial(_either, Max))


SYMPTOM = "crash: evaluate_min(...) with unbacked symints"


def demo(device: str) -> Demo:
    def fn(x: Tensor, keep: Tensor) -> Tensor:
        return x[keep].diagonal().sin()

    return Demo(fn, [(rand(device, 8, 4), keep) for keep in masks(device, 8, 6, 3)])
