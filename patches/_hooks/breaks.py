"""Lets a patch break the graph at a higher-order op, for a reason that only the whole graph shows.

The frame is traced again, and this time stops at that op. Under `fullgraph` the reason is raised.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import takewhile
from typing import Any, NamedTuple, NoReturn

from torch._dynamo import exc
from torch._dynamo.variables import higher_order_ops
from torch._guards import TracingContext
from torch.fx import Node

from ...base import record
from ...base.edit import Edit, Function
from .dynamo import Captured

_CALLS = (
    "CondHigherOrderVariable",
    "WhileLoopHigherOrderVariable",
    "ScanHigherOrderVariable",
    "AutogradFunctionApplyVariable",
)


class Break(NamedTuple):
    patch: str
    title: str
    reason: str
    applies: Callable[[Node], bool]  # the same line may be reached by a program that is fine

    def stop(self) -> None:
        exc.unimplemented(gb_type=self.title, context="", explanation=self.reason, hints=[])


_breaks: dict[str, Break] = {}  # by the user's line


def break_at(graph: Captured, call: Node, why: Break) -> NoReturn:
    line = record.line_of(call)
    if not graph.may_break or line in _breaks:
        why.stop()
    _breaks[line] = why
    raise exc.UnspecializeRestartAnalysis(restart_reason=why.reason)


def _break_here() -> Break | None:
    """If no traced frame is the user's, a node has the innermost one for its line."""
    innermost = (f"{f.filename}:{f.lineno}" for f in TracingContext.extract_stack()[-1:])
    return next(filter(None, map(_breaks.get, (record.line_of(), *innermost))), None)


def _call(original: Function, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """A break in a function that was inlined has that compiled alone, with no reader in sight."""
    last = next(iter(reversed(tx.output.graph.nodes)), None)
    result = original(self, tx, *args, **kwargs)
    may_break = not (tx.one_graph or tx.error_on_graph_break)
    if _breaks and may_break and (why := _break_here()):
        added = takewhile(lambda node: node is not last, reversed(tx.output.graph.nodes))
        if any(map(why.applies, added)):
            record.note(why.patch, "a higher-order op", f"breaks the graph: {why.title.lower()}")
            why.stop()
    return result


def need_breaks(edit: Edit) -> None:
    edit.need(exc, "UnspecializeRestartAnalysis", "unimplemented")
    edit.refresh(_breaks.clear)  # those of a patch that is switched off
    for name in _CALLS:
        edit.wrap(getattr(higher_order_ops, name), "call_function", _call)
