"""An op that refuses an empty input, as `amax` does, refuses it only if its branch is taken.

torch makes a fact of what such an op asserts, and checks that where the size is computed. Here the
check stands in the branch, and nothing outside the branch learns from it.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import sympy
import torch
from torch._ops import HigherOrderOperator
from torch.fx import Node
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ...base import record
from ...base.edit import Function
from ...base.examples import is_unbacked
from ...base.layouts import is_strided
from ._emptiness import answer_if_not_empty

_CHECKED = "strideguard_checked_in_a_branch"  # on a ShapeEnv: such sizes
_MAY_NOT_RUN = ("cond", "switch", "while_loop")

# For a size: a tensor and a dimension that has it, or None once it is checked.
Places = dict[Any, tuple[Node, int] | None]


class _Thread(threading.local):
    # While an op of the program is first traced: the op, and its sizes from outside its branch.
    op: tuple[Any, Places] | None = None
    in_subgraph = False  # of a higher-order op, which runs again what has been traced already


_thread = _Thread()


def _sizes_from_outside(tracer: Any, node: Node) -> Places:
    while tracer and getattr(tracer.source_target, "__name__", None) not in _MAY_NOT_RUN:
        tracer = tracer.parent
    if not tracer:
        return {}
    given = (n.meta.get("example_value") for n in tracer.graph.find_nodes(op="placeholder"))
    outside = free_unbacked_symbols([n for n in given if type(n) is torch.SymInt or is_strided(n)])
    return {
        size.node.expr: (each, dim)
        for each in node.all_input_nodes
        if is_strided(fake := each.meta.get("example_value"))
        for dim, size in enumerate(cast(Any, fake.shape))
        if is_unbacked([size]) and size.node.expr.free_symbols <= set(outside)
    }


@contextmanager
def first_traced(op: Any, tracer: Any = None) -> Iterator[None]:
    """Of a node of Dynamo's with its tracer, or of a function that is exported."""
    target = op.target if isinstance(op, Node) else op
    before = _thread.op, _thread.in_subgraph
    _thread.in_subgraph |= isinstance(target, HigherOrderOperator)
    _thread.op = None if _thread.in_subgraph else (op, _sizes_from_outside(tracer, op))
    try:
        yield
    finally:
        _thread.op, _thread.in_subgraph = before


def _check_before(node: Node, tensor: Node, dim: int) -> None:
    what = f"{record.name_of(node)} takes no input whose dimension {dim} is empty"
    with node.graph.inserting_before(node):
        size = node.graph.call_method("size", (tensor, dim))
        count = node.graph.call_function(torch.scalar_tensor, (size,), {"dtype": torch.bool})
        node.graph.call_function(torch._assert_async, (count, what))
    record.note("conv.nonempty", node, "refuses an empty input only if its branch is taken")


def _needed(question: SymNode, sizes: Any) -> list[Any]:
    """Those of the sizes that the question is about, if all that it asks is that they are not 0."""
    env = question.shape_env
    needed = [n for n in sizes if question.expr.xreplace({env.replace(n): 0}) == sympy.false]
    is_all = needed and answer_if_not_empty(question.expr, [*map(env.replace, needed)], env)
    return needed if is_all and not question.statically_known_true("", 0) else []


def expect_true(original: Function, self: SymNode, file: str, line: int) -> bool:
    node, places = _thread.op or (None, vars(self.shape_env).get(_CHECKED, {}))
    if not (needed := _needed(self, places)):
        return original(self, file, line)
    for size in needed:
        if node and (place := places[size]):
            _check_before(node, *place)
            vars(self.shape_env).setdefault(_CHECKED, {})[size] = places[size] = None
    return True


def answer_as_torch(question: SymNode, file: str, line: int) -> bool | None:
    """A program that cannot be traced without the fact gets it, with torch's check."""
    env = question.shape_env
    sizes = [*map(env.replace, vars(env).get(_CHECKED, ()))]
    sizes = [n for n in sizes if n.free_symbols & question.expr.free_symbols]
    answer = answer_if_not_empty(question.expr, sizes, env) if sizes else None
    for size in sizes if answer is not None else ():
        env.guard_or_defer_runtime_assert(size >= 1, f"{file}:{line}")
    return answer
