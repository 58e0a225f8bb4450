"""A view that was taken of `x` before `x.data = y` is returned as a view of `y`.

AOTAutograd cuts a returned view from its input again, after it has made the assignment. Here the
assignment is made between compiled parts, once the view exists.

https://github.com/pytorch/pytorch/issues/94773
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...base.edit import Edit
from ...base.layouts import is_strided
from .._analysis.names import name_of
from .._hooks.dynamo import CAPTURED, Captured, values_of
from .._hooks.fakes import FAKE
from .._hooks.op_rules import OpRule
from .._infra.demo import Demo, rand
from ._parts import keep_outside
from ._sharing import storage_of

_ASSIGNMENTS = ("set_", "shallow_copy_data_")
_OLD = "strideguard_old_storages"


def _remember(mode: Any, op: Any, args: Any, kwargs: Any) -> Any:
    if is_strided(args[0]):
        vars(args[0]).setdefault(_OLD, []).append(args[0].untyped_storage())
    return NotImplemented


def _assign_outside(graph: Captured) -> None:
    left = {old._cdata for arg in graph.inputs for old in getattr(arg.fake_tensor, _OLD, ())}
    results = graph.gm.graph.output_node().all_input_nodes if left else ()
    if left.isdisjoint(storage_of(fake) for node in results for fake in values_of(node)):
        return
    for node in graph.gm.graph.nodes:
        if name_of(node) in (*_ASSIGNMENTS, "_lower_version_count_by_1"):
            what = "is made between compiled parts, because a view of the old memory is returned"
            keep_outside(node, "alias.old_views", what)


def install(edit: Edit) -> None:
    edit.register(FAKE, OpRule(lambda op: getattr(op, "_opname", None) in _ASSIGNMENTS, _remember))
    edit.register(CAPTURED, _assign_outside)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(held: Tensor, new: Tensor) -> Tensor:
        row = held[1]
        held.data = new * 2
        return row

    return Demo(fn, [(rand(device, 3, 4), rand(device, 3, 4))])
