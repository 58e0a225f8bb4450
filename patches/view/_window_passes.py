"""Keeps Inductor's graph passes from changing the memory that a window is cut from."""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import freezing
from torch._inductor.fx_passes import reinplace
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...base import record
from ...base.edit import Edit, Function
from ...base.layouts import is_slice, is_strided
from .._analysis import traced
from .._analysis.stride_uses import argument
from .._analysis.traced import EAGER
from .._hooks.noops import KEEP
from ._windows import COPY, READ, SCATTER, needs_own_storage, windows_on


def _is_functionalized(op: Any) -> bool:
    return isinstance(op, torch._ops.HigherOrderOperator) and "functional" in op.name()


def _has_its_own_offset(node: Node, origin: Node) -> bool:
    """A copy of a slice is no no-op for a window on it, which counts from the copy's start."""
    copy, source = node.meta["val"], origin.meta["val"]
    if not is_strided(copy) or statically_known_true(
        copy.storage_offset() == source.storage_offset()
    ):
        return False
    # A mutating op's stand-in later becomes windows on a copy of its argument.
    updated = any(_is_functionalized(user.target) for _, user in EAGER.readers(node))
    if keep := updated or bool(windows_on(node)):
        record.note("view.as_strided", node, "stays, because a view counts from its start", True)
    return keep


def _by_mutating_a_clone(original: Function, node: Node) -> bool:
    """The clone of a slice has neither its offset nor what lies around its elements."""
    base, views = argument(node, 0), argument(node, 2)
    whole = traced.value(base)
    through_window = any(view.target is READ for view in views)
    return original(node) and not (through_window and is_strided(whole) and is_slice(whole))


def _as_scatters(original: Function, graph: Graph, node: Node) -> Any:
    """An earlier scatter has left a clone's layout on its result, which is too small for this."""
    base = argument(node, 0)
    if is_strided(whole := traced.value(base)) and is_slice(whole):
        base.meta["val"] = whole
    return original(graph, node)


def _without_whole_copies(original: Function, graph: Graph) -> Any:
    """Only the scatters that this pass takes up can be made in place afterwards."""
    scatters = graph.find_nodes(op="call_function", target=SCATTER)
    hidden = list(filter(needs_own_storage, scatters))
    for node in hidden:
        node.target = COPY
    try:
        return original(graph)
    finally:
        for node in hidden:
            node.target = SCATTER


def restrain_passes(edit: Edit) -> None:
    edit.register(KEEP, _has_its_own_offset)
    edit.wrap(reinplace, "canonicalize_view_scatter_ops", _without_whole_copies)
    edit.wrap(reinplace, "scatter_always_uses_mutation", _by_mutating_a_clone)
    edit.wrap(reinplace, "_decompose_scatter_functional", _as_scatters)
    # Its copy of the direct input would hide the base, whose pin does the same job.
    edit.wrap(freezing, "enforce_as_strided_input_layout", lambda original, gm: None)
