"""A custom op with effects gets any layout, whatever its tag says.

It is called through `with_effects`, whose lowering applies no constraint. And any op is left
unconstrained, in silence, if a pass has lost the record of its eager arguments.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._library import utils
from torch.fx import map_arg
from torch.utils._pytree import tree_leaves

from ...base import record
from ...base.edit import Edit, Function
from .._analysis import traced
from .._hooks.lowering import REQUIRE
from .._infra.demo import Demo, ops, rand
from .._lowering.force import is_in_memory


def _constraint(op: Any) -> Any:
    if not isinstance(op, torch._ops.OpOverload) or utils.is_builtin(op):
        return None
    return lowering.tag_to_layout_constraint(utils.get_layout_constraint_tag(op))


def _with_effects(original: Function, token: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    node, constraint = V.graph.current_node, _constraint(op)
    given, buffers = tree_leaves((args, kwargs)), len(V.graph.buffers)
    stored = all(is_in_memory(x) for x in given if isinstance(x, ir.TensorBox))
    if constraint is lowering.constrain_to_fake_tensors:
        fakes, keyword_fakes = map_arg((node.args[2:], node.kwargs), traced.value)
        args = lowering.constrain_to_fake_tensor(args, fakes)
        kwargs = lowering.constrain_to_fake_tensor(kwargs, keyword_fakes)
    elif constraint is not None:
        call = SimpleNamespace(target=op, args=node.args[2:], kwargs=node.kwargs, meta=node.meta)
        args, kwargs = constraint(call, *args, **kwargs)
    if len(V.graph.buffers) > buffers:
        record.note("ops.effects", op, "is handed the layouts that its tag asks for", stored, node)
    return original(token, op, *args, **kwargs)


def _restore_eager_arguments(graph: GraphLowering) -> tuple[()]:
    """torch then constrains the op by itself, so nothing is left to require."""
    for node in graph.module.graph.nodes:
        lost = node.op == "call_function" and "eager_input_vals" not in node.meta
        if lost and _constraint(node.target) is lowering.constrain_to_fake_tensors:
            node.meta["eager_input_vals"] = map_arg((node.args, node.kwargs), traced.value)
            if traced.is_known(node):  # or else it is one of Inductor's own
                record.note("ops.effects", node, "is handed eager's layouts, which a pass had lost")
    return ()


def install(edit: Edit) -> None:
    edit.need(utils, "get_layout_constraint_tag", "is_builtin")
    edit.need(lowering, "tag_to_layout_constraint")
    edit.need(lowering, "constrain_to_fake_tensor", "constrain_to_fake_tensors")
    edit.wrap(lowering.lowerings, torch.ops.higher_order.with_effects, _with_effects)
    edit.register(REQUIRE, _restore_eager_arguments)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    sense = ops().sense_in_order
    return Demo(lambda x: sense((x.t() + 1).contiguous()), [(rand(device, 6, 10),)])
