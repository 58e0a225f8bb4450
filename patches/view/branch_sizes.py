"""`torch.cond` raises "name 'u0' is not defined" if its branches' results differ in an inner size.

Each branch is held to the strides of the merged result, which hold a size that is known only after
the branch has run. Here it is held to their order, at its own sizes.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from ...base import record
from ...base.compat import branching_ops
from ...base.edit import Edit, Function
from ...base.layouts import dense
from .._infra.demo import Demo, rand
from .._lowering.force import expr
from .._lowering.order import guess


def _exact_strides(
    original: Function, cls: Any, x: Any, exact_strides: Any, *args: Any, **kwargs: Any
) -> Any:
    node = getattr(getattr(V.graph, "parent", None), "current_node", None)
    if node is not None and node.target in branching_ops():
        merged = V.graph.sizevars.shape_env.unbacked_renamings
        unknown = {merged.get(each, each) for each in node.meta.get("unbacked_bindings") or ()}
        if not unknown.isdisjoint(free_unbacked_symbols([*map(expr, exact_strides)])):
            order = sorted(range(len(exact_strides)), key=lambda d: -guess(expr(exact_strides[d])))
            exact_strides = dense(x.get_size(), order)
            record.note("view.branch_sizes", node, "lays each branch's result out at its own sizes")
    return original(cls, x, exact_strides, *args, **kwargs)


def install(edit: Edit) -> None:
    edit.need(ShapeEnv, "unbacked_renamings")
    edit.wrap(ir.ExternKernel, "require_exact_strides", _exact_strides)


SYMPTOM = "crash: name 'u...' is not defined"


def demo(device: str) -> Demo:
    def fn(x: Tensor, flag: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():  # torch.cond would trace in eager too
            return (x.repeat(1, 2) + 1 if flag else x - 1) * 2
        return torch.cond(flag, lambda y: y.repeat(1, 2) + 1, lambda y: y - 1, (x,)) * 2

    x = rand(device, 3, 4)
    return Demo(fn, [(x, torch.tensor(flag, device=device)) for flag in (True, False)])
