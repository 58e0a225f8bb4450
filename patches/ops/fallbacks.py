"""ATen ops without a lowering lose channels-last, or get strides that their kernel cannot take.

In a backward graph torch copies their inputs to contiguous, and in a forward graph it leaves them
free. But the choice is stored at the op's first compile and then used for both. Here it is made
for each graph: free in forward, and in backward the traced strides, which need no copy where
eager needed none and keep the `.contiguous()` that a kernel like weight norm's relies on.

Related: https://github.com/pytorch/pytorch/pull/140996
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor
from torch._inductor import graph, ir, lowering
from torch._inductor.virtualized import V
from torch._library import utils
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_map

from ...base import record
from ...base.edit import Edit, Function
from ...base.layouts import is_strided, lies_in
from .._analysis import traced
from .._infra.demo import Demo, rand
from .._lowering.force import force, need_forcing

_implicit: set[Any] = set()


def _note_implicit(op: Any) -> None:
    builtin = isinstance(op, torch._ops.OpOverload) and utils.is_builtin(op)
    if builtin and utils.get_layout_constraint_tag(op, with_default=False) is None:
        _implicit.add(op)


def _make_fallback(original: Function, op: Any, *args: Any, **kwargs: Any) -> Any:
    if "layout_constraint" in kwargs:
        _note_implicit(op)
    return original(op, *args, **kwargs)


def _traced_strides(node: Node, *args: Any, **kwargs: Any) -> Any:
    def constrain(arg: Any, source: Any) -> Any:
        like: Any = traced.value(source) if isinstance(source, Node) else None
        return force(arg, like.stride()) if isinstance(arg, ir.IRNode) and is_strided(like) else arg

    values = [traced.value(each) for each in node.all_input_nodes]
    if not all(lies_in(value, range(value.dim())) for value in filter(is_strided, values)):
        record.note("ops.fallbacks", node, "is handed eager's strides, not contiguous copies")
    sources = iter(tree_leaves((node.args, node.kwargs)))
    return tree_map(lambda arg: constrain(arg, next(sources)), (args, kwargs))


def _constraints(original: Function, fn: Any) -> Any:
    if fn in _implicit and _is_fallback(fn):
        if V.graph.is_backward:
            return _traced_strides
        if original(fn) is not None:
            what = "is spared the contiguous copies of an earlier backward"
            record.note("ops.fallbacks", fn, what, at=V.graph.current_node)
        return None
    return original(fn)


def _is_fallback(op: Any) -> bool:
    return getattr(lowering.lowerings.get(op), "_is_fallback_handler", False)


def install(edit: Edit) -> None:
    need_forcing(edit)
    edit.need(utils, "get_layout_constraint_tag", "is_builtin")
    # Those that earlier compiles have made stand last in the table.
    for op in itertools.takewhile(_is_fallback, reversed(lowering.lowerings)):
        _note_implicit(op)
    edit.wrap(graph, "make_fallback", _make_fallback)
    edit.wrap(graph, "maybe_layout_constraints", _constraints)


SYMPTOM = "wasteful layout"


def demo(device: str) -> Demo:
    def fn(x: Tensor, grid: Tensor) -> Tensor:
        return torch.nn.functional.grid_sample(x, grid, align_corners=False)

    x, grid = rand(device, 2, 4, 3, 3, 3, last=True, grad=True), rand(device, 2, 2, 2, 2, 3)
    copy_of_x = "((2, 4, 3, 3, 3), (108, 27, 9, 3, 1), torch.float32)"
    return Demo(fn, [(x, grid)], code=lambda text: copy_of_x not in text)
