"""A tensor that is `set_` to an input's memory is returned as a copy, if that memory is updated.

AOTAutograd does not see that the two share a storage, and returns the input's new value. Here the
tensor is set, and the memory updated, between compiled parts.

In the trace it also keeps its old sizes and strides, by which `flatten` or an index goes. Here it
takes its source's.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._mode_utils import no_dispatch

from ...base import record
from ...base.edit import Edit
from ...base.layouts import is_strided, same_place
from .._analysis.names import name_of
from .._hooks.dynamo import CAPTURED, Captured, is_written, values_of
from .._hooks.functionalize import AFTER, Call
from .._hooks.op_rules import OpRule, one_of
from .._infra.demo import Demo, rand
from ._parts import update_in_order
from ._sharing import storage_of, storages_of

_SET = torch.ops.aten.set_.source_Tensor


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


def _take_over_layout(call: Call) -> None:
    if not all(isinstance(x, FunctionalTensor) for x in call.args):
        return
    tensor, source = call.args
    if is_strided(source) and not same_place(tensor, source):
        record.note_traced("alias.set_view", call.op, "gives the tensor its source's layout")
        with no_dispatch(), torch._C._PreserveDispatchKeyGuard():
            torch._C._set_meta_in_tls_dispatch_include(True)
            tensor.set_(
                tensor.untyped_storage(), source.storage_offset(), source.shape, source.stride()
            )


def install(edit: Edit) -> None:
    edit.register(AFTER, OpRule(one_of(_SET), _take_over_layout))
    edit.register(CAPTURED, _find)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> tuple[Tensor, ...]:
        rows = x.new_empty(0).set_(x[1:]).mul_(2)
        return rows, x, rows.flatten()[1:].sum()

    return Demo(fn, [(rand(device, 3, 4),)], then=lambda rows, *rest: (rows.add_(1), *rest))
