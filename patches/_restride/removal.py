"""Takes the restride copies out of Inductor's graph where a pin does the same for less.

By now each node remembers its traced layout, so the copy has done its work. Left in, it could
stand between an update and the input that Inductor would have made it on in place.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch._inductor import compile_fx
from torch._inductor.fx_passes import reinplace
from torch._library.utils import is_builtin
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Graph, GraphModule, Node

from ...base.edit import Edit, Function
from ...base.layouts import is_strided
from .._analysis.aliases import NOW
from .._analysis.stride_uses import argument, root
from .._analysis.traced import EAGER
from .._analysis.traits import OBSERVES_STRIDES, Trait, has
from .._hooks.noops import KEEP
from .._hooks.passes import JOINT
from . import copies, early_write

aten = torch.ops.aten
_NOT_TO_AN_INPUT = "strideguard_not_to_an_input"
_OF_A_DROPPED_COPY = "strideguard_of_a_dropped_copy"


def reads_strides(node: Node) -> bool:
    """Its fake value is computed again from its inputs', which would fail on other strides."""
    return isinstance(node.target, HigherOrderOperator) or has(node.target, OBSERVES_STRIDES)


def _users_of_its_layout(node: Node) -> Iterator[Node]:
    """Its readers, and those of the same tensor's later values, which take their layout from it."""
    values = [node]
    for value in values:
        for view, user in EAGER.readers(value):
            yield user
            if has(user.target, Trait.KEEPS_LAYOUT) and user.args[0] is view:
                values.append(user)


def _has_its_layout_read(node: Node) -> bool:
    return any(
        reads_strides(user) or (isinstance(user.target, OpOverload) and not is_builtin(user.target))
        for user in _users_of_its_layout(node)
    )


def gives_a_result_its_strides(node: Node) -> bool:
    return any(user.op == "output" for user in _users_of_its_layout(node))


def is_seen(node: Node) -> bool:
    """Whether Inductor will have to put it in memory with eager's strides and offset."""
    return EAGER.is_returned(node) or _has_its_layout_read(node)


def _mark_other_copies(graph: Graph) -> None:
    """Once a clone of an input has been dropped, an update of it would pass for the input's."""
    for node in graph.find_nodes(op="call_function", target=aten.copy.default):
        node.meta[_NOT_TO_AN_INPUT] = root(node).op != "placeholder"


def _is_seen_update(node: Node, source: Node | None = None) -> bool:
    is_copy = node.target is aten.copy.default and not node.meta.get(_NOT_TO_AN_INPUT)
    return is_copy and early_write.last_write(node) is not None and is_seen(node)


def _drop_copies(graph: Graph) -> None:
    upstream: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in upstream or reads_strides(node):
            upstream.update(node.all_input_nodes)
        if not copies.is_marked(node):
            continue
        source, update = copies.source_of(node), _is_seen_update(node)
        if node in upstream or update or gives_a_result_its_strides(node):
            if not update:
                copies.tell(node, copies=not _is_computed(EAGER.base(source)))
        else:
            copies.tell(node, copies=False)
            for view in NOW.of(node)[1:]:
                view.meta[_OF_A_DROPPED_COPY] = True
            node.replace_all_uses_with(source)
            graph.erase_node(node)


def _storage(original: Function, node: Node) -> Any:
    """The reinplace pass tells aliases by their fakes, and these views' are still the copy's."""
    is_tensor = is_strided(node.meta.get("val"))  # a split has a list, and no storage
    while is_tensor and node.meta.get(_OF_A_DROPPED_COPY) and (source := NOW.source(node)):
        node = source
    return original(node)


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
        copies.close(getattr(gm, name), in_place=())
    if any(map(copies.is_marked, gm.graph.nodes)):
        _drop_copies(gm.graph)
    result = original(gm, *args, **kwargs)
    candidates = gm.graph.find_nodes(op="call_function", target=aten.copy.default)
    if updates := list(filter(_is_seen_update, candidates)):
        in_place = early_write.write_early(gm.graph, updates)
        for node in filter(copies.is_marked, updates):
            copies.tell(node, copies=node not in in_place)
        gm.recompile()
    return result


def install(edit: Edit) -> None:
    edit.register(JOINT, _mark_other_copies)
    edit.register(KEEP, _is_seen_update)
    edit.wrap(reinplace, "get_node_storage", _storage)
    edit.wrap(compile_fx, "_recursive_post_grad_passes", _post_grad)
