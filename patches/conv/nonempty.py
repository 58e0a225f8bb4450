"""Norms, pools, attention and losses fail to trace on a data-dependent size that might be 0.

Each asks whether its input is empty, to take a short cut or to raise an error. Where the trace may
not break, as with `fullgraph=True` and in `torch.export`, it then fails. Here the op is traced for
an input that is not empty, in a way that is right for an empty one too.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._dynamo import utils
from torch._dynamo.symbolic_convert import InstructionTranslatorBase, tls
from torch._ops import OpOverload
from torch.fx import Graph, Interpreter, Node
from torch.fx.experimental.sym_node import SymNode

from ...base.edit import Edit, Function
from .._hooks.exporting import EXPORTED, Arguments, Call
from .._hooks.interpreter import AROUND, Run, run_with
from .._hooks.questions import UNANSWERED
from .._infra.composite import wrap_composite
from .._infra.demo import Demo, masks, rand
from ._emptiness import presumed_answer, traced, without_short_cut
from ._empty_batch_norm import batch_norm
from ._in_branches import answer_as_torch, expect_true, first_traced


def _run_node(
    original: Function, tracer: Any, node: Any, args: Any, kwargs: Any, nnmodule: Any
) -> Any:
    tx = getattr(tls, "current_tx", None)
    with first_traced(node, tx and tx.output.current_tracer):
        # After a graph break the op runs eagerly, and takes an empty input.
        if tx is None or not (tx.one_graph or tx.error_on_graph_break):
            return original(tracer, node, args, kwargs, nnmodule)
        return traced(node, (args, kwargs), lambda given: original(tracer, node, *given, nnmodule))


def _drop_failed_call(graph: Graph) -> None:
    """The tracer adds an op's node before it runs the op, and gives it a value afterwards."""
    last = next(iter(reversed(graph.nodes)))
    if isinstance(last.target, OpOverload) and "val" not in last.meta:
        graph.erase_node(last)


def _in_export(tracer: Any, func: Any, call: Call, arguments: Arguments) -> Any:
    def tried(given: Arguments) -> Any:
        count = len(tracer.graph.nodes)
        try:
            return call(given)
        except RuntimeError:
            if len(tracer.graph.nodes) > count:
                _drop_failed_call(tracer.graph)
            raise

    with first_traced(func):
        return traced(func, arguments, tried)


def _traced_again(interpreter: Interpreter, node: Node, run: Run) -> Any:
    values = {each: interpreter.env[each] for each in node.all_input_nodes}
    if not node.op.startswith("call"):
        return run()
    return traced(node, values, lambda given: run_with(interpreter, given, run))


def _batch_norm(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    return without_short_cut(partial(batch_norm, original), *args, **kwargs)


def install(edit: Edit) -> None:
    edit.need(InstructionTranslatorBase, "one_graph", "error_on_graph_break")
    edit.wrap(utils, "run_node", _run_node)
    edit.wrap(SymNode, "expect_true", expect_true)
    edit.register(UNANSWERED, presumed_answer)
    edit.register(UNANSWERED, answer_as_torch)
    edit.register(AROUND, _traced_again)
    edit.register(EXPORTED, _in_export)
    wrap_composite(edit, torch.ops.aten.batch_norm.default, _batch_norm)
    wrap_composite(edit, torch.ops.aten.instance_norm.default, without_short_cut)


SYMPTOM = "crash: Could not guard on data-dependent expression"


def demo(device: str) -> Demo:
    def fn(x: Tensor, keep: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return torch.nn.functional.batch_norm(x[..., keep], mean, variance)

    x, statistics = rand(device, 2, 4, 8), (rand(device, 4), rand(device, 4).exp())
    return Demo(fn, [(x, keep, *statistics) for keep in masks(device, 8, 5, 0)])
