"""Breaks the graph at a branch or a loop whose several layouts the program can tell apart."""

from __future__ import annotations

from itertools import takewhile
from typing import Any

from torch._dynamo import exc
from torch._dynamo.variables import higher_order_ops

from ...base import record
from ...base.edit import Edit, Function
from .._hooks.dynamo import CAPTURED, Captured
from ._several_layouts import is_marked, observed, refusal

_CALLS = ("CondHigherOrderVariable", "WhileLoopHigherOrderVariable", "ScanHigherOrderVariable")
_reasons: dict[str, str] = {}  # by the user's line


def _break(reason: str) -> None:
    exc.unimplemented(
        gb_type="Result with several layouts", context="", explanation=reason, hints=[]
    )


def _check(graph: Captured) -> None:
    """Only the whole graph shows it, so the frame is traced again."""
    for call, observer in observed(graph.gm):
        line, reason = record.line_of(call), refusal(call, observer)
        if not graph.may_break or line in _reasons:
            _break(reason)
        _reasons[line] = reason
        raise exc.UnspecializeRestartAnalysis(restart_reason=reason)


def _call(original: Function, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """A break in a function that was inlined has that compiled alone, with no reader in sight."""
    last = next(iter(reversed(tx.output.graph.nodes)), None)
    result = original(self, tx, *args, **kwargs)
    may_break = not (tx.one_graph or tx.error_on_graph_break)
    if _reasons and may_break and (reason := _reasons.get(record.line_of())):
        added = takewhile(lambda node: node is not last, reversed(tx.output.graph.nodes))
        if any(map(is_marked, added)):
            record.note("view.branches", "control flow", "breaks the graph, to keep its layouts")
            _break(reason)
    return result


def install(edit: Edit) -> None:
    edit.need(exc, "UnspecializeRestartAnalysis", "unimplemented")
    edit.register(CAPTURED, _check)
    for name in _CALLS:
        edit.wrap(getattr(higher_order_ops, name), "call_function", _call)
