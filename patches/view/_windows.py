"""Finds the windows that `as_strided` and its kin cut from a node's memory."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch import Tensor
from torch._inductor.virtualized import V
from torch.fx import Node, map_arg

from ...base.examples import example
from ...base.layouts import is_slice
from ...base.overlap import Window, lies_within
from .._analysis import traced
from .._analysis.stride_uses import argument
from .._analysis.traced import EAGER
from .._analysis.traits import Trait, has
from .._lowering.force import end_of, expr

aten = torch.ops.aten
READ, COPY = aten.as_strided.default, aten.as_strided_copy.default
SCATTER = aten.as_strided_scatter.default


def is_window(node: Node) -> bool:
    return has(node.target, Trait.ADDRESSES_STORAGE) and not has(node.target, Trait.WRITES)


def windows_on(base: Node) -> list[Node]:
    if EAGER.source(base) is not None:
        return []
    pairs = EAGER.readers(base)
    return [user for view, user in pairs if is_window(user) and user.args[0] is view]


def seen_by(window: Node, node: Node) -> Tensor:
    """The layout of `node` that the window's numbers were written for."""
    added_by_a_pass = window.target is READ and not traced.was_traced_as_view(window)
    return node.meta["val"] if added_by_a_pass else traced.value(node)


def reach(base: Node, whole: Tensor) -> Any:
    """The end, in the storage, of the base and of all windows on it and on its later values."""
    ends = [end_of(whole.shape, whole.stride(), whole.storage_offset())]
    for window in windows_on(base):
        seen = traced.value(window)
        if window.target is SCATTER:
            ends += [end_of(*_geometry(window)), reach(window, seen)]
        elif window.target is READ:
            ends.append(end_of(seen.shape, seen.stride(), seen.storage_offset()))
    return sympy.Max(*ends)


def first_seen(base: Node, whole: Tensor) -> Any:
    """Where the first of them starts. A later call's storage may have nothing before that."""
    starts = [expr(whole.storage_offset())]
    for window in windows_on(base):
        if window.target in (READ, COPY, SCATTER):
            starts.append(expr(_geometry(window)[2]))
        if window.target is SCATTER:
            is_shown = EAGER.is_returned(window) and not V.graph.aot_mode
            starts.append(0 if is_shown else first_seen(window, traced.value(window)))
    return sympy.Min(*starts)


def _geometry(window: Node) -> tuple[Any, Any, Any]:
    """Its sizes, strides and offset."""
    given = window.args[2 if window.target is SCATTER else 1 :]
    given = (*given, window.kwargs.get("storage_offset"))[:3]
    sizes, strides, offset = map_arg(given, lambda node: node.meta["val"])
    cut_from = seen_by(window, argument(window, 0))
    return sizes, strides, cut_from.storage_offset() if offset is None else offset


def _stays_in(window: Node, whole: Tensor) -> bool:
    sizes, strides, offset = _geometry(window)
    inset = expr(offset) - expr(whole.storage_offset())
    if expr(whole.storage_offset()).free_symbols & inset.free_symbols:
        return False  # it depends on the slice that the caller passes
    part = Window(example([offset])[0], tuple(example(sizes)), tuple(example(strides)))
    own = tuple(example(whole.shape)), tuple(example(whole.stride()))
    return lies_within(part, Window(example([whole.storage_offset()])[0], *own))


def sees_around(base: Node) -> bool:
    """Whether a window on it, or on a later value of it, may show more than its elements."""
    for window in windows_on(base):
        if window.target in (READ, COPY, SCATTER) and not _stays_in(window, seen_by(window, base)):
            return True
        if window.target is SCATTER and is_slice(traced.value(window)) and _shows_around(window):
            return True
    return False


def _shows_around(scatter: Node) -> bool:
    """To the caller, or to a window."""
    return EAGER.is_returned(scatter) or sees_around(scatter)


def needs_own_storage(scatter: Node) -> bool:
    """Whether, made in place in a slice, it would change or be shown the memory around that."""
    base, part = argument(scatter, 0), argument(scatter, 1)
    if not is_slice(whole := seen_by(scatter, base)):
        return False
    is_update = any(u.target is aten.copy_.default and u.args[0] is base for u in scatter.users)
    if _stays_in(scatter, whole):
        # Only an input has memory around it that the caller of a result could be shown.
        is_seen = _shows_around if base.op == "placeholder" else sees_around
        return is_seen(scatter) and not is_update
    return not (is_update and has(part.target, Trait.KEEPS_LAYOUT))  # or alias.outer_write had it
