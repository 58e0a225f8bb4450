"""An exported program loses each `contiguous()` that its example did not need.

On another layout, the `view` after it raises, a custom op reads the wrong elements, and an update
goes to the caller's tensor. Here the call stays in the graph wherever an op could tell.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._library.utils import is_builtin
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.fx.experimental import proxy_tensor
from torch.utils._pytree import tree_leaves

from ...base import record
from ...base.edit import Edit
from ...base.layouts import is_strided
from .._analysis.aliases import NOW
from .._analysis.stride_uses import passes_layout_on
from .._analysis.traits import OBSERVES_STRIDES, Trait, has
from .._hooks.exporting import EXPORTED, FINISHED, Arguments, Call

aten = torch.ops.aten
_KEPT = "strideguard_kept"


def _keep(tracer: Any, func: Any, call: Call, arguments: Arguments) -> Any:
    result, (args, kwargs) = call(arguments), arguments
    is_dropped = func is Tensor.contiguous and args and result is args[0]
    if not is_dropped or type(result) is not FakeTensor or isinstance(result, torch.nn.Parameter):
        return result
    is_constant = proxy_tensor.get_proxy_slot(result, tracer, None) is None
    if is_constant or not is_strided(result):
        return result
    # The tracer knows a tensor by its identity, so the result has to be another object.
    kept = aten.contiguous.default(aten.alias.default(result), **kwargs)
    node = proxy_tensor.get_proxy_slot(kept, tracer).proxy.node
    if node.target is aten.contiguous.default:
        node.meta[_KEPT] = True
    return kept


def _can_tell(op: Any) -> bool:
    if isinstance(op, OpOverload) and is_builtin(op):
        traits = OBSERVES_STRIDES | Trait.MAY_ASSUME_LAYOUT
        return has(op, traits) or op in (aten.view.default, aten.view_as.default)
    return isinstance(op, torch._ops.OperatorBase)


def _is_updated_or_returned(node: Node) -> bool:
    return any(
        user.op == "output"
        or (has(user.target, Trait.WRITES) and alias in tree_leaves((user.args[:1], user.kwargs)))
        for alias, user in NOW.readers(node)
    )


def _prune(gm: GraphModule) -> None:
    calls = gm.graph.find_nodes(op="call_function", target=aten.contiguous.default)
    kept = [node for node in calls if node.meta.pop(_KEPT, False)]
    observed: set[Node] = set()
    for node in reversed(gm.graph.nodes) if kept else ():
        if _can_tell(node.target) or (node in observed and passes_layout_on(node)):
            observed.update(node.all_input_nodes)
    for node in reversed(kept):
        dropped = node.all_input_nodes  # the alias
        if node in observed or _is_updated_or_returned(node):
            record.note("view.exported_inputs", node.target, "stays in the graph", at=node)
        else:
            dropped.insert(0, node)
        for each in dropped:
            each.replace_all_uses_with(each.all_input_nodes[0])
            gm.graph.erase_node(each)
    if kept:
        gm.recompile()


def _prune_all(gm: GraphModule, _: object) -> None:
    for module in gm.modules():
        if isinstance(module, GraphModule):
            _prune(module)


def install(edit: Edit) -> None:
    edit.need(proxy_tensor, "get_proxy_slot")
    edit.register(EXPORTED, _keep)
    edit.register(FINISHED, _prune_all)
