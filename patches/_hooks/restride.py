"""Takes the copies of `marks` out of the graph again where nothing can tell.

By now each node remembers its traced layout, so the copy has done its work. Left in, it could
stand between an update and the input that Inductor would have made it on in place.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import compile_fx
from torch.fx import Node

from .._infra.edit import Edit, Function
from . import marks, traced

aten = torch.ops.aten
# Their fake values are computed again from their inputs', which would fail on other strides.
_BY_STRIDES = (aten.as_strided, aten.as_strided_scatter, aten.view_as_complex, aten.resize)


def reads_strides(node: Node) -> bool:
    return (
        isinstance(node.target, torch._ops.HigherOrderOperator)
        or node.target is aten.view.dtype
        or getattr(node.target, "overloadpacket", None) in _BY_STRIDES
    )


def _drop_copies(original: Function, gm: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    if any(marks.KEY in node.meta for node in gm.graph.nodes):
        upstream: set[Node] = set()
        for node in reversed(gm.graph.nodes):
            if node in upstream or reads_strides(node):
                upstream.update(node.all_input_nodes)
            if node.op != "call_function" or marks.KEY not in node.meta or node in upstream:
                continue
            if all(user.op != "output" for _, user in traced.readers(node)):
                node.replace_all_uses_with(node.args[node.meta[marks.KEY]])
                gm.graph.erase_node(node)
    return original(gm, *args, **kwargs)


def install(edit: Edit) -> None:
    edit.wrap(compile_fx, "_recursive_post_grad_passes", _drop_copies)
