"""A dropout that drops nothing returns a copy, and in eager its input.

So in evaluation, `y = dropout(x); y += z` leaves `x` alone. Here it returns its input if either is
written to afterwards, or the caller gets both. Elsewhere the copy stays: `cond` and the loops
refuse operands and results that alias.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Interpreter, Node
from torch.utils._pytree import tree_leaves

from ...base import record
from ...base.edit import Edit
from ...base.layouts import is_strided
from .._analysis.names import is_in_place
from .._hooks.dynamo import CAPTURED, Captured, written_by
from .._hooks.interpreter import AROUND, Run
from .._infra.demo import Demo, rand
from ._sharing import storage_of

_SHOWN = "_strideguard_dropouts"
_DROPOUTS = (F.dropout, torch.dropout, torch.ops.aten.dropout, torch.ops.aten.dropout.default)


def _is_idle(node: Node) -> bool:
    if node.op != "call_function" or node.target not in _DROPOUTS:
        return False
    given: dict[str, Any] = dict(
        zip(("input", "p", "train"), node.args, strict=False), **node.kwargs
    )
    return given.get("p") == 0 or given.get("train", given.get("training")) is False


def _storages(nodes: Iterable[Node]) -> set[int]:
    values = tree_leaves([n.meta.get("example_value", n.meta.get("val")) for n in nodes])
    return {storage_of(x) for x in values if is_strided(x) and torch._C._has_storage(x)}


def _updated_by(node: Node) -> set[int]:
    """An exported graph has ATen's ops, and none of Dynamo's marks."""
    if isinstance(node.target, torch._ops.OpOverload) and is_in_place(node):
        return _storages(node.all_input_nodes[:1])
    return set(map(storage_of, written_by(node)))


def _that_show(graph: Graph, held: set[int]) -> Iterator[Node]:
    """The idle dropouts whose copy can be told. `held` are the storages that the caller has."""
    idle = list(filter(_is_idle, graph.nodes))
    eagers: dict[int, int] = {}  # for each copy, the storage that eager has in its place
    for node in idle:
        for source in _storages(node.all_input_nodes[:1]):
            eagers |= dict.fromkeys(_storages([node]), eagers.get(source, source))
    counts = collections.Counter(eagers.get(each, each) for each in held)
    shown = {storage for storage, count in counts.items() if count > 1}
    for node in reversed(list(graph.nodes)) if idle else ():
        if _is_idle(node) and any(eagers.get(each) in shown for each in _storages([node])):
            yield node
        shown.update(eagers.get(each, each) for each in _updated_by(node))


def _input_of(node: Node) -> Node:
    record.note("alias.dropout", node, "returns its input, as in eager")
    return node.all_input_nodes[0]


def _bypass_captured(captured: Captured) -> None:
    for graph in dict.fromkeys(node.graph for _, node in captured.calls if _is_idle(node)):
        ends = [*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes]
        nodes = list(_that_show(graph, _storages(ends if graph is captured.gm.graph else ())))
        for node in nodes:
            node.replace_all_uses_with(_input_of(node))
        if nodes and graph.owning_module is not None:
            graph.owning_module.recompile()


def _run_exported(interpreter: Interpreter, node: Node, run: Run) -> Any:
    if "val" not in node.meta or not _is_idle(node):
        return run()
    found = vars(interpreter)  # once for the graph
    if _SHOWN not in found:
        found[_SHOWN] = set(_that_show(node.graph, set()))
    return interpreter.env[_input_of(node)] if node in found[_SHOWN] else run()


def install(edit: Edit) -> None:
    edit.register(CAPTURED, _bypass_captured)
    edit.register(AROUND, _run_exported)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        y = x.sin()
        F.dropout(y, 0.1, training=False).add_(1)
        return y * x

    return Demo(fn, [(rand(device, 3, 4),)])
