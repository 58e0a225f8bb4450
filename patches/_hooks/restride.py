"""Takes the copies of `marks` out of Inductor's graph where a pin does the same for less.

By now each node remembers its traced layout, so the copy has done its work. Left in, it could
stand between an update and the input that Inductor would have made it on in place.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor import compile_fx
from torch._library.utils import is_builtin
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, GraphModule, Node

from .._infra.edit import Edit, Function
from . import early_write, marks, traced
from .noops import KEEP
from .observers import argument

aten = torch.ops.aten
# Their fake values are computed again from their inputs', which would fail on other strides.
_BY_STRIDES = (aten.as_strided, aten.as_strided_scatter, aten.view_as_complex, aten.resize)


def reads_strides(node: Node) -> bool:
    return (
        isinstance(node.target, HigherOrderOperator)
        or node.target is aten.view.dtype
        or getattr(node.target, "overloadpacket", None) in _BY_STRIDES
    )


def is_seen(node: Node) -> bool:
    """Whether Inductor will have to put it in memory with eager's strides and offset."""
    return any(
        user.op == "output"
        or reads_strides(user)
        or (isinstance(user.target, OpOverload) and not is_builtin(user.target))
        for _, user in traced.readers(node)
    )


def _is_seen_update(node: Node, source: Node | None = None) -> bool:
    is_copy = node.target is aten.copy.default
    return is_copy and early_write.last_write(node) is not None and is_seen(node)


def _drop_copies(graph: Graph) -> None:
    upstream: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in upstream or reads_strides(node):
            upstream.update(node.all_input_nodes)
        if not marks.is_marked(node):
            continue
        source, update = marks.source_of(node), _is_seen_update(node)
        if node in upstream or update or any(u.op == "output" for _, u in traced.readers(node)):
            if not update:
                marks.tell(node, copies=not _is_computed(traced.base(source)))
        else:
            marks.tell(node, copies=False)
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _is_computed(node: Node) -> bool:
    """Whether Inductor can write it in any layout, so that a copy of it fuses away."""
    return torch.Tag.pointwise in getattr(node.target, "tags", ())


def _retraced(gm: GraphModule) -> Iterator[str]:
    """The bodies that a later pass traces again as a while_loop's, and which need their copies."""
    for node in gm.graph.nodes:
        if isinstance(node.target, HigherOrderOperator) and node.target.name() in (
            "scan",
            "map_impl",
        ):
            yield argument(node, 0).target


def _post_grad(original: Function, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    for name in _retraced(gm):
        marks.close(getattr(gm, name), in_place=())
    if any(map(marks.is_marked, gm.graph.nodes)):
        _drop_copies(gm.graph)
    result = original(gm, *args, **kwargs)
    copies = gm.graph.find_nodes(op="call_function", target=aten.copy.default)
    if updates := list(filter(_is_seen_update, copies)):
        in_place = early_write.write_early(gm.graph, updates)
        for node in filter(marks.is_marked, updates):
            marks.tell(node, copies=node not in in_place)
        gm.recompile()
    return result


def install(edit: Edit) -> None:
    edit.hand(KEEP, _is_seen_update)
    edit.wrap(compile_fx, "_recursive_post_grad_passes", _post_grad)
