"""`as_strided` on a view reads other elements than in eager.

Its strides and offset count in the memory of the base of the view chain. Inductor holds only the
direct input to eager's strides, and may compute just that slice into a buffer of its own. Here
the base gets eager's strides, and the window is cut from the base.

https://github.com/pytorch/pytorch/issues/197431
"""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch._inductor import freezing, ir, lowering
from torch._inductor.fx_passes import post_grad, reinplace
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..shared import traced
from ..shared.demo import Demo, rand
from ..shared.edit import Edit, Function
from ..shared.force import expr, force, placed, view_of, write
from ..shared.pin import lower_pinned, need_pinning
from ..shared.strides import is_slice, is_strided

aten = torch.ops.aten
_READ, _COPY = aten.as_strided.default, aten.as_strided_copy.default
_SCATTER = aten.as_strided_scatter.default
_WINDOWS = (_READ, _COPY, _SCATTER, aten.resize.default, aten.resize_as.default)


def _windows_on(base: Node) -> list[Node]:
    if traced.source(base) is not None:
        return []
    pairs = traced.readers(base)
    return [user for view, user in pairs if user.target in _WINDOWS and user.args[0] is view]


def _seen_by(window: Node, node: Node) -> Any:
    """The layout of `node` that the window's numbers were written for."""
    added_by_a_pass = window.target is _READ and not traced.was_traced_as_view(window)
    return node.meta["val"] if added_by_a_pass else traced.value(node)


def _bases(graph: Any) -> dict[Node, Any]:
    """Lowered bases, kept here because the interpreter forgets a value after its last user."""
    return vars(graph).setdefault("strideguard_bases", {})


def _run_node(original: Function, self: Any, n: Node) -> Any:
    windows = _windows_on(n)
    if not windows:
        return original(self, n)
    _bases(self)[n] = lower_pinned(original, self, n, _seen_by(windows[0], n))
    return _bases(self)[n]


def _reach(base: Node, whole: Any) -> Any:
    """The end, in the storage, of the base and of all windows on it and on its later values."""

    def end(sizes: Any, strides: Any, offset: Any) -> Any:
        steps = ((expr(n) - 1) * expr(stride) for n, stride in zip(sizes, strides, strict=True))
        return expr(offset) + 1 + sum(steps)

    ends = [end(whole.shape, whole.stride(), whole.storage_offset())]
    for window in _windows_on(base):
        seen = traced.value(window)
        if window.target is _SCATTER:
            sizes, strides, *rest = map_arg(window.args[2:], lambda node: node.meta["val"])
            offset = rest[0] if rest and rest[0] is not None else seen.storage_offset()
            ends += [end(sizes, strides, offset), _reach(window, seen)]
        elif window.target is _READ:
            ends.append(end(seen.shape, seen.stride(), seen.storage_offset()))
    return sympy.Max(*ends)


def _lower(original: Function, *args: Any, storage_offset: Any = None, **kwargs: Any) -> Any:
    node = V.graph.current_node
    base = traced.base(node.args[0]) if node.target in _WINDOWS else None
    if kwargs or base not in _bases(V.graph):
        extra = {} if storage_offset is None else {"storage_offset": storage_offset}
        return original(*args, **extra, **kwargs)
    x, (size, stride, *rest) = args[0], args[2 if node.target is _SCATTER else 1 :]
    whole, part = _seen_by(node, base), _seen_by(node, node.args[0])
    offset = rest[0] if rest else storage_offset
    offset = expr(part.storage_offset() if offset is None else offset)
    start = expr(whole.storage_offset())
    memory = force(_bases(V.graph)[base], whole.stride())
    if node.target is not _SCATTER:
        window = view_of(memory, size, stride, offset - start, x.get_dtype())
        return lowering.clone(window) if node.target is _COPY else window
    if is_slice(whole):  # later windows may read what lies around its elements
        around = view_of(memory, [_reach(base, whole)], [1], -start)
        memory = view_of(placed(around, [1]), whole.shape, whole.stride(), start)
    else:
        memory = force(ir.ExternKernel.copy_input(memory), whole.stride())
    write(args[1], view_of(memory, size, stride, offset - start, x.get_dtype()))
    if base is node.args[0]:
        return memory
    inset = expr(part.storage_offset()) - start
    return view_of(memory, part.shape, part.stride(), inset, x.get_dtype())


def _is_functionalized(op: Any) -> bool:
    return isinstance(op, torch._ops.HigherOrderOperator) and "functional" in op.name()


def _same_meta(original: Function, node1: Node, node2: Node) -> bool:
    """A copy of a slice is no no-op for a window on it, which counts from the copy's start."""
    if not original(node1, node2):
        return False
    copy, source = node1.meta["val"], node2.meta["val"]
    moved = is_strided(copy) and not statically_known_true(
        copy.storage_offset() == source.storage_offset()
    )
    # A mutating op's stand-in later becomes windows on a copy of its argument.
    updated = any(_is_functionalized(user.target) for _, user in traced.readers(node1))
    return not (moved and (updated or _windows_on(node1)))


def _by_mutating_a_clone(original: Function, node: Node) -> bool:
    """The clone of a slice has neither its offset nor what lies around its elements."""
    base, _, views = node.args
    whole = traced.value(base)
    through_window = any(view.target is _READ for view in views)
    return original(node) and not (through_window and is_strided(whole) and is_slice(whole))


def _as_scatters(original: Function, graph: Any, node: Any) -> Any:
    """An earlier scatter has left a clone's layout on its result, which is too small for this."""
    base = node.args[0]
    if is_strided(whole := traced.value(base)) and is_slice(whole):
        base.meta["val"] = whole
    return original(graph, node)


def install(edit: Edit) -> None:
    edit.wrap(reinplace, "_decompose_scatter_functional", _as_scatters)
    edit.wrap(reinplace, "scatter_always_uses_mutation", _by_mutating_a_clone)
    need_pinning(edit)
    edit.wrap(GraphLowering, "run_node", _run_node)
    edit.wrap(post_grad, "same_meta", _same_meta)
    # Its copy of the direct input would hide the base, whose pin does the same job.
    edit.wrap(freezing, "enforce_as_strided_input_layout", lambda original, gm: None)
    for op in (_READ, _COPY, _SCATTER):
        edit.wrap(lowering.lowerings, op, _lower)


def demo(device: str) -> Demo:
    def fn(x: Any) -> Any:
        return (x + 1)[:, 2:].as_strided((2, 2), (6, 1)) * 2

    return Demo(fn, [(rand(device, 4, 6),)])
