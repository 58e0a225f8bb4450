"""A write to a piece of `unsafe_chunk` misses the whole, and one to the whole misses the pieces.

Such ops return views without telling autograd, and so the trace takes their results for copies.
Here they are traced as views, below autograd, in a graph that has both sides at a write. An LSTM
cell, which updates its gates and drops the whole, keeps its code.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch.fx import Interpreter, Node

from ...base import record
from ...base.edit import Edit
from .._analysis.names import name_of
from .._hooks.dynamo import CAPTURED, Captured, is_written
from .._hooks.functionalize import REDISPATCH, Call
from .._hooks.interpreter import AROUND, Run
from .._hooks.op_rules import OpRule, one_of
from .._infra.demo import Demo, rand
from ._sharing import storages_of
from ._unseen import shows_in_export, storages_in, that_show

aten = torch.ops.aten
_VIEWS = {
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
    aten.dequantize.self: aten.alias.default,  # of float32, which it has no need to convert
}
_NAMES = {"unsafe_chunk", *(op._opname for op in _VIEWS)}
_SHOWN = "strideguard_unsafe_views"


def _is_unsafe(node: Node) -> bool:
    return node.op.startswith("call") and name_of(node) in _NAMES


def _show(node: Node) -> None:
    setattr(TracingContext.get(), _SHOWN, True)
    record.note("alias.unsafe_views", node, "shares memory with its input, as in eager")


def _find_captured(captured: Captured) -> None:
    for graph in dict.fromkeys(node.graph for _, node in captured.calls if _is_unsafe(node)):
        # What is cut from an input's new value would be returned in place of a view of the input.
        updated = [arg.fake_tensor for arg in captured.inputs if is_written(arg.fake_tensor)]
        held = [*storages_of(updated), *storages_in(graph.output_node().all_input_nodes)]
        for node in that_show(graph, _is_unsafe, held):
            _show(node)


def _find_exported(interpreter: Interpreter, node: Node, run: Run) -> Any:
    if shows_in_export(interpreter, node, _is_unsafe) and TracingContext.try_get():
        _show(node)
    return run()


def _as_a_view(call: Call) -> Any:
    if not hasattr(TracingContext.try_get(), _SHOWN):
        return NotImplemented
    if call.op is aten.dequantize.self and call.args[0].dtype != torch.float32:
        return NotImplemented
    with call.mode:
        return _VIEWS[call.op](*call.args, **call.kwargs)


def install(edit: Edit) -> None:
    edit.register(CAPTURED, _find_captured)
    edit.register(AROUND, _find_exported)
    edit.register(REDISPATCH, OpRule(one_of(*_VIEWS), _as_a_view))


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        gates = x.sin()
        gates.unsafe_chunk(2, 1)[0].sigmoid_()
        return gates * x

    return Demo(fn, [(rand(device, 3, 4),)])
