"""When an exported program updates each of its inputs, and when it reads them.

Functionalization forgets that, since it puts off every update to the end.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._inductor.virtualized import V
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.utils._pytree import tree_leaves

from ...base.edit import Edit
from ...base.layouts import is_strided
from ...base.operators import written_values
from .._analysis.traits import Trait, has
from .._analysis.updates import base_of, value_of
from .._hooks.exporting import FINISHED
from .._hooks.functionalize import BEFORE, Call
from .._hooks.interpreter import AROUND, Run
from .._hooks.op_rules import OpRule

_NOW, _STORAGE = "strideguard_now", "strideguard_first_storage"
_EXPORTED = "strideguard_is_exported"
_KEPT, _EARLIER = "strideguard_times", "strideguard_earlier_times"


@dataclass
class Times:
    """In the program, time is counted in updates. In a package's code, it is counted in kernels."""

    trace: int = 0  # torch makes several
    uses: list[int] = field(default_factory=list)
    updates: list[int] = field(default_factory=list)


def _times_of(call: Call, values: Any) -> Iterator[Times]:
    """They are kept on the storage that each had at first, which for an input the graph has."""
    for tensor in tree_leaves(values):
        if isinstance(tensor, FunctionalTensor) and is_strided(base := base_of(tensor)):
            if not hasattr(base, _STORAGE):
                setattr(base, _STORAGE, value_of(base).untyped_storage())
            storage = getattr(base, _STORAGE)
            if getattr(storage, _KEPT, Times()).trace != id(call.mode):
                setattr(storage, _KEPT, Times(id(call.mode)))
            yield getattr(storage, _KEPT)


def _is_exported(trace: Any) -> bool:
    """The answer is kept on the trace's mode or interpreter, since `V` is slow to ask."""
    if _EXPORTED not in vars(trace):
        setattr(trace, _EXPORTED, V.aot_compilation is True or torch.compiler.is_exporting())
    return getattr(trace, _EXPORTED)


def _reads_elements(op: Any) -> bool:
    return not has(op, Trait.VIEW | Trait.READS_NO_ELEMENTS)


def _keep_time(call: Call) -> None:
    if not _is_exported(call.mode):
        return
    now = getattr(call.mode, _NOW, 0)
    for times in _times_of(call, [call.args, [*call.kwargs.values()]]):
        times.uses.append(now)
    if has(call.op, Trait.WRITES):
        for times in _times_of(call, written_values(call.op, call.args, call.kwargs)):
            times.updates.append(now)
        setattr(call.mode, _NOW, now + 1)


def kept_on(value: Any) -> Times:
    storage = value.untyped_storage() if is_strided(value) else None
    return getattr(storage, _EARLIER, None) or getattr(storage, _KEPT, Times())


def _mark(gm: GraphModule, user_inputs: Collection[str]) -> None:
    """A decomposed program makes all its updates at the end, so it has to remember the order.

    The mark is on its first result, since an input's would not be saved.
    """
    inputs = (node for node in gm.graph.find_nodes(op="placeholder") if node.name in user_inputs)
    found = [kept_on(node.meta.get("val")) for node in inputs]
    if any(times.updates for times in found):
        spans = [[n and [min(n), max(n)] for n in (each.uses, each.updates)] for each in found]
        for node in gm.graph.output_node().all_input_nodes[:1]:
            node.meta["custom"] = {**node.meta.get("custom", {}), _EARLIER: spans}


def marked_in(graph: Graph) -> dict[Node, Times]:
    """For each input, unless a pass of the user's has changed their number."""
    marks = (each.meta.get("custom", {}).get(_EARLIER) for each in graph.nodes)
    inputs, found = graph.find_nodes(op="placeholder"), next(filter(None, marks), ())
    pairs = zip(inputs, found, strict=True) if len(found) == len(inputs) else ()
    return {node: Times(0, *spans) for node, spans in pairs}


def _recall(interpreter: Interpreter, node: Node, run: Run) -> Any:
    value = run()
    if node.op != "placeholder" or not (
        isinstance(value, FunctionalTensor) and _is_exported(interpreter)
    ):
        return value
    if _EARLIER not in vars(interpreter):
        setattr(interpreter, _EARLIER, marked_in(node.graph))
    if times := getattr(interpreter, _EARLIER).get(node):
        setattr(value_of(value).untyped_storage(), _EARLIER, times)
    return value


def install(edit: Edit) -> None:
    edit.register(BEFORE, OpRule(_reads_elements, _keep_time))
    edit.register(FINISHED, _mark)
    edit.register(AROUND, _recall)
