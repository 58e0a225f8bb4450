"""A returned view of an updated input shows other elements, if the input is a slice.

AOTAutograd takes such a view from the input again after the graph has run. If the view's ops have
dynamic arguments, it copies the offset of the graph's result, which lies in the input's new value
and not in the input. Here the graph cuts that result from the input. Its elements are never read.

    new = mul(x, 2)                     new = mul(x, 2)
    return new, slice(new, 1, s0)   ->  return new, slice(x, 1, s0)
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._functorch import aot_autograd, config
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput, PlainAOTOutput
from torch._functorch._aot_autograd.schemas import OutputType
from torch.fx import Graph, Node

from ...base import record
from ...base.edit import Edit, Function
from ...base.layouts import is_strided, same_layout
from .._analysis.aliases import NOW
from .._infra.demo import Demo, rand


def _results(graph: Graph) -> Iterator[tuple[Any, Any]]:
    """Each result, with what AOTAutograd says that it is."""
    output: Any = graph.output_node()
    return zip(output.args[0], output.meta.get("desc", ()), strict=False)


def _new_values(graph: Graph) -> dict[Any, Node]:
    """For each input's last value: the `copy_` that writes it back, or else the input itself."""
    inputs = graph.find_nodes(op="placeholder")
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    found = {write.args[1]: write for write in writes if write.args[0] in inputs}
    for node, role in _results(graph):
        if isinstance(role, InputMutationAOTOutput):
            found.update((node, x) for x in inputs if x.meta.get("desc") == role.mutated_input)
    return found


def _is_taken_by_offset(info: Any) -> bool:
    if info.output_type != OutputType.alias_of_input:
        return False
    steps = info.view_meta_sequence if config.view_replay_for_aliased_outputs else None
    return steps is None or any(step.has_symbolic_inputs for step in steps.sequence)


def _cut_from_input(view: Node, inputs: dict[Any, Node]) -> Node:
    chain = NOW.chain(view)
    new = next((node for node in chain if node in inputs), view)
    if new is view or not is_strided(value := new.meta.get("val")):
        return view
    if not same_layout(value, inputs[new].meta["val"]):
        return view
    cut = {new: inputs[new]}
    with view.graph.inserting_before(max(view, inputs[new]).next):
        for step in reversed(chain[: chain.index(new)]):
            cut[step] = view.graph.node_copy(step, lambda node: cut.get(node, node))
    record.note("view.returned_offset", view, "is cut from its input, not from the new value")
    return cut[view]


def _capture(original: Function, aot_state: Any, *args: Any, **kwargs: Any) -> Any:
    captured = original(aot_state, *args, **kwargs)
    infos, gm = aot_state.fw_metadata.output_info, captured.graph_module
    if aot_state.aot_config.is_export or not any(map(_is_taken_by_offset, infos)):
        return captured
    inputs, output = _new_values(gm.graph), gm.graph.output_node()
    results = list(output.args[0])
    for n, (node, role) in enumerate(_results(gm.graph)):
        if isinstance(role, PlainAOTOutput) and _is_taken_by_offset(infos[role.idx]):
            results[n] = _cut_from_input(node, inputs)
    if results != list(output.args[0]):
        output.update_arg(0, type(output.args[0])(results))
        gm.graph.eliminate_dead_code(lambda node: NOW.source(node) is None or node.is_impure())
        gm.recompile()
    return captured


def install(edit: Edit) -> None:
    edit.wrap(aot_autograd, "aot_stage1_graph_capture", _capture)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        x.mul_(2)
        return x[1 : x.size(0) - 1]

    return Demo(fn, [((rand(device, 8, 4, grad=True) * 1)[2:],)], dynamic=True)
