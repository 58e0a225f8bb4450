"""Breaks the graph at a branch or a loop whose several layouts the program can tell apart."""

from __future__ import annotations

from ...base.edit import Edit
from .._analysis.names import name_of
from .._hooks.breaks import Break, break_at, need_breaks
from .._hooks.dynamo import CAPTURED, Captured
from ._several_layouts import is_marked, observed, refusal


def _check(graph: Captured) -> None:
    for call, observer in observed(graph.gm):
        patch = "view.branches" if name_of(call) == "cond" else "view.carries"
        why = Break(patch, "Result with several layouts", refusal(call, observer), is_marked)
        break_at(graph, call, why)


def install(edit: Edit) -> None:
    need_breaks(edit)
    edit.register(CAPTURED, _check)
