"""A custom op with effects gets any layout, whatever its tag says.

It is called through `with_effects`, whose lowering applies no constraint. And any op is left
unconstrained, in silence, if a pass has lost the record of its eager arguments.
"""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch._inductor import lowering
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._library import utils
from torch.fx import Node, map_arg

from .._hooks import traced
from .._infra.demo import Demo, ops, rand
from .._infra.edit import Edit, Function


def _constraint(op: Any) -> Any:
    if not isinstance(op, torch._ops.OpOverload) or utils.is_builtin(op):
        return None
    return lowering.tag_to_layout_constraint(utils.get_layout_constraint_tag(op))


def _with_effects(original: Function, token: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    node, constraint = V.graph.current_node, _constraint(op)
    if constraint is lowering.constrain_to_fake_tensors:
        fakes, keyword_fakes = map_arg((node.args[2:], node.kwargs), traced.value)
        args = lowering.constrain_to_fake_tensor(args, fakes)
        kwargs = lowering.constrain_to_fake_tensor(kwargs, keyword_fakes)
    elif constraint is not None:
        call = SimpleNamespace(target=op, args=node.args[2:], kwargs=node.kwargs, meta=node.meta)
        args, kwargs = constraint(call, *args, **kwargs)
    return original(token, op, *args, **kwargs)


def _run_node(original: Function, self: Any, n: Node) -> Any:
    lost = n.op == "call_function" and "eager_input_vals" not in n.meta
    if lost and _constraint(n.target) is lowering.constrain_to_fake_tensors:
        n.meta["eager_input_vals"] = map_arg((n.args, n.kwargs), traced.value)
    return original(self, n)


def install(edit: Edit) -> None:
    edit.need(utils, "get_layout_constraint_tag", "is_builtin")
    edit.need(lowering, "tag_to_layout_constraint")
    edit.need(lowering, "constrain_to_fake_tensor", "constrain_to_fake_tensors")
    edit.wrap(lowering.lowerings, torch.ops.higher_order.with_effects, _with_effects)
    edit.wrap(GraphLowering, "run_node", _run_node)


def demo(device: str) -> Demo:
    sense = ops().sense_in_order
    return Demo(lambda x: sense((x.t() + 1).contiguous()), [(rand(device, 6, 10),)])
