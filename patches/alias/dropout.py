"""A dropout that drops nothing returns a copy, and in eager its input.

So in evaluation, `y = dropout(x); y += z` leaves `x` alone, and a slice loses its gaps. Here it
returns its input if that has gaps, if either is written to afterwards, or if the caller gets both.
Elsewhere the copy stays: `cond` and the loops refuse operands and results that alias. If they
refuse a slice's, the frame is traced again with the copies.
"""

from __future__ import annotations

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo import exc
from torch._dynamo.output_graph import SubgraphTracer
from torch._guards import CompileContext
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Interpreter, Node

from ...base import record
from ...base.edit import Edit, Function
from ...base.layouts import is_dense, is_strided
from .._analysis.aliases import NOW
from .._hooks.dynamo import CAPTURED, Captured
from .._hooks.fakes import in_same_place
from .._hooks.interpreter import AROUND, Run
from .._infra.composite import wrap_composite
from .._infra.demo import Demo, rand
from ._unseen import shows_in_export, storages_in, that_show

aten = torch.ops.aten
_DROPOUTS = (F.dropout, torch.dropout, aten.dropout, aten.dropout.default)
_ALIASED, _REFUSED = "strideguard_dropout_aliased", "strideguard_dropout_refused"


def _this_compile() -> dict[str, Any]:
    """It outlasts a restart of the frame."""
    return getattr(CompileContext.try_get(), "__dict__", {})


def _with_its_gaps(original: Function, input: Tensor, p: float, train: bool | None) -> Tensor:
    drops = train and p != 0
    if drops or not is_strided(input) or is_dense(input) or _REFUSED in _this_compile():
        return original(input, p, train)
    _this_compile()[_ALIASED] = True
    record.note_traced("alias.dropout", aten.dropout.default, "returns its input, as in eager")
    if torch.compiler.is_exporting() and type(input) is FakeTensor and not CompileContext.try_get():
        copy = original(input, p, train)  # export cannot start again, and keeps the op itself
        copy.data = in_same_place(cast(FakeTensor, input).fake_mode, input)
        return copy
    return aten.alias.default(input)


def _has_aliasing(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    found, state = original(self, *args, **kwargs), _this_compile()
    if found.has_aliasing and state.pop(_ALIASED, False):
        state[_REFUSED] = True
        raise exc.UnspecializeRestartAnalysis(restart_reason="control flow refuses an idle dropout")
    return found


def _is_idle(node: Node) -> bool:
    if node.op != "call_function" or node.target not in _DROPOUTS:
        return False
    given: dict[str, Any] = dict(
        zip(("input", "p", "train"), node.args, strict=False), **node.kwargs
    )
    return given.get("p") == 0 or given.get("train", given.get("training")) is False


def _input_of(node: Node) -> Node:
    record.note("alias.dropout", node, "returns its input, as in eager")
    return node.all_input_nodes[0]


def _rewrite_captured(captured: Captured) -> None:
    for graph in dict.fromkeys(node.graph for _, node in captured.calls if _is_idle(node)):
        ends = [*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes]
        held = storages_in(ends if graph is captured.gm.graph else ())
        shown = list(that_show(graph, _is_idle, held))
        for node in shown:
            node.replace_all_uses_with(_input_of(node))
        # Export traces a branch again when this compile is over.
        copies = list(filter(_is_idle, graph.nodes)) if _REFUSED in _this_compile() else []
        for node in copies:
            node.target, node.args, node.kwargs = torch.clone, (node.all_input_nodes[0],), {}
        if (shown or copies) and graph.owning_module is not None:
            graph.owning_module.recompile()


def _enters_a_subgraph(node: Node) -> bool:
    return any(isinstance(user.target, HigherOrderOperator) for _, user in NOW.readers(node))


def _run_exported(interpreter: Interpreter, node: Node, run: Run) -> Any:
    if shows_in_export(interpreter, node, _is_idle):
        return interpreter.env[_input_of(node)]
    if "val" in node.meta and _is_idle(node) and _enters_a_subgraph(node):
        return interpreter.env[node.all_input_nodes[0]].clone()
    return run()


def install(edit: Edit) -> None:
    edit.need(exc, "UnspecializeRestartAnalysis")
    wrap_composite(edit, aten.dropout.default, _with_its_gaps)
    edit.wrap(SubgraphTracer, "has_aliasing", _has_aliasing)
    edit.register(CAPTURED, _rewrite_captured)
    edit.register(AROUND, _run_exported)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        y = x.sin()
        F.dropout(y, 0.1, training=False).add_(1)
        return y * x

    return Demo(fn, [(rand(device, 3, 4),)])
