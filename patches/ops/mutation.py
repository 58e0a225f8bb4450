"""With dynamic sizes, a custom op that mutates a slice writes to the wrong elements.

The slice is rebuilt from its base with `aten.sym_storage_offset`. That has no lowering, so it is
measured at run time on a copy of the slice, where it is 0. The traced value is eager's. And in
backward the base may be an activation that Inductor has re-laid: it gets eager's strides back.

https://github.com/pytorch/pytorch/issues/198068
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor
from torch._inductor import fx_utils, ir, lowering
from torch._inductor.fx_passes import post_grad
from torch._inductor.virtualized import V
from torch.fx import Graph, Node

from ...base import record
from ...base.edit import Edit, Function
from ...base.layouts import is_dense, is_slice, is_strided, order_of, same_layout, same_place
from .._analysis import traced
from .._hooks.passes import POST_GRAD, REINPLACE, Repair
from .._infra.demo import Demo, ops, rand
from .._lowering.force import expr
from .._restride.copies import node_in_order

_OFFSET = torch.ops.aten.sym_storage_offset.default


def _storage_offset(x: ir.TensorBox) -> Any:
    record.note("ops.mutation", V.graph.current_node, "is the offset that the slice has in eager")
    return expr(V.graph.current_node.meta["val"])


def _fake_arguments(original: Function, x: Node, *args: Any, **kwargs: Any) -> Any:
    """Without them, the offset is not computed again from what a pass has made of the slice."""
    found, *arguments = original(x, *args, **kwargs)
    return found and x.target is not _OFFSET, *arguments


def _bases(graph: Graph) -> Iterator[tuple[Node, int, Node]]:
    op = torch.ops.higher_order.auto_functionalized_v2
    for call in graph.find_nodes(op="call_function", target=op):
        for n, base in enumerate(cast(list[Node], call.kwargs["_all_bases"])):
            yield call, n, base


def _restore(call: Node, base: Node, eager: Any) -> bool:
    now = base.meta.get("val")
    if not (is_strided(now) and is_dense(eager)):
        return False
    if same_layout(eager, now) and (is_slice(eager) or not is_slice(now)):
        return False
    call.replace_input_with(base, node_in_order(base, order_of(eager), call))
    record.note("ops.mutation", call, "finds its argument in eager's strides", True)
    return True


def _restore_bases(graph: Graph) -> None:
    for call, _, base in _bases(graph):
        _restore(call, base, traced.value(base))


def _recall_gaps(base: Node) -> None:
    """The op's views are cut by eager's numbers, though a pass may have made the fake dense."""
    chain = traced.EAGER.chain(base)
    eager, now = traced.value(chain[-1]), chain[-1].meta.get("val")
    if chain[-1].op != "call_function" or not is_strided(now):
        return
    if is_slice(eager) and not same_place(eager, now):
        for node in chain:
            node.meta["val"] = traced.value(node)


def _restore_cloned_bases(graph: Graph) -> Repair:
    """A base may become an input that is updated in place, and is cloned as if it had not."""
    before = {(call, n): base.meta.get("val") for call, n, base in _bases(graph)}

    def repair() -> bool:
        restored = [
            _restore(call, base, before[call, n])
            for call, n, base in _bases(graph)
            if (call, n) in before and n in call.meta.get("only_clone_these_tensors", ())
        ]
        return any(restored)

    return repair


def _decompose(original: Function, graph: Graph, *args: Any, **kwargs: Any) -> Any:
    for _, _, base in _bases(graph):
        _recall_gaps(base)
    return original(graph, *args, **kwargs)


def install(edit: Edit) -> None:
    edit.register(POST_GRAD, _restore_bases)
    edit.register(REINPLACE, _restore_cloned_bases)
    edit.wrap(post_grad, "decompose_auto_functionalized", _decompose)
    edit.wrap(fx_utils, "get_fake_args_kwargs", _fake_arguments)
    edit.replace(lowering.lowerings, _OFFSET, _storage_offset)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    sense_ = ops().sense_

    def fn(x: Tensor) -> Tensor:
        y = x + 1
        sense_(y[2:, 1:])
        return y * 2

    return Demo(fn, [(rand(device, 6, 10),), (rand(device, 7, 13),)], dynamic=True)
