"""A tensor that is `set_` to an input's memory is returned as a copy, if that memory is updated.

AOTAutograd does not see that the two share a storage, and returns the input's new value. Here the
tensor is set, and the memory updated, between compiled parts.
"""

from __future__ import annotations

from torch import Tensor

from ...base.edit import Edit
from .._analysis.names import name_of
from .._hooks.dynamo import CAPTURED, Captured, is_written, values_of
from .._infra.demo import Demo, rand
from ._parts import update_in_order
from ._sharing import storage_of, storages_of


def _find(graph: Captured) -> None:
    made = [
        fake
        for _, node in graph.calls
        if name_of(node) == "set_" and node.all_input_nodes[0].op != "placeholder"
        for fake in values_of(node.all_input_nodes[0])
    ]
    results = graph.gm.graph.output_node().all_input_nodes if made else ()
    returned = storages_of(made) & storages_of(x for node in results for x in values_of(node))
    inputs = (arg.fake_tensor for arg in graph.inputs if returned)
    if shared := [x for x in inputs if storage_of(x) in returned and is_written(x)]:
        update_in_order(graph.gm, shared, "alias.set_view", "a result is set to an input's memory")


def install(edit: Edit) -> None:
    edit.register(CAPTURED, _find)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> tuple[Tensor, Tensor]:
        return x.new_empty(0).set_(x[1:]).mul_(2), x

    return Demo(fn, [(rand(device, 3, 4),)], then=lambda rows, x: (rows.add_(1), x))
