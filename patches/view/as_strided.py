"""`as_strided` on a view reads other elements than in eager.

Its strides and offset count in the memory of the base of the view chain. Inductor holds only the
direct input to eager's strides, and may compute just that slice into a buffer of its own. Here
the base gets eager's strides, and the window is cut from the base. On a GPU, an input is not
replaced by a copy if a window reaches beyond its elements.

https://github.com/pytorch/pytorch/issues/197431
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir, lowering
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...base import record
from ...base.edit import Edit, Function
from ...base.layouts import is_slice
from .._analysis.stride_uses import argument
from .._analysis.traced import EAGER, was_traced_as_view
from .._hooks.lowering import REQUIRE, Requirement, held
from .._infra.demo import Demo, rand
from .._lowering.force import expr, force, placed, view_of, write
from ._own_memory import keep_in_place, need_own_memory
from ._window_passes import restrain_passes
from ._windows import (
    COPY,
    READ,
    SCATTER,
    first_seen,
    is_window,
    reach,
    seen_by,
    sees_around,
    windows_on,
)


def _require(graph: GraphLowering) -> Iterator[Requirement]:
    for window in filter(is_window, graph.module.graph.nodes):
        base = EAGER.base(argument(window, 0))
        direct = base is window.args[0]  # torch holds that to its strides
        reason = "an as_strided view counts in them"
        yield Requirement(base, seen_by(window, base), reason, window, routine=direct)
        if base.op == "placeholder" and window in windows_on(base)[:1] and sees_around(base):
            keep_in_place(graph, base, window)


def _is_an_empty_input(base: Node) -> bool:
    """A generated kernel would be handed a null pointer for it, whatever its storage holds."""
    return base.op == "placeholder" and statically_known_true(base.meta["val"].numel() == 0)


def _copy_by_aten(*args: Any, **kwargs: Any) -> Any:
    return lowering.fallback_handler(COPY, add_to_fallback_set=False)(*args, **kwargs)


def _with_surroundings(base: Node, whole: Tensor, memory: ir.TensorBox) -> ir.TensorBox:
    """A copy of a slice at its offset, with as much of the memory around it as is seen."""
    start, first = expr(whole.storage_offset()), first_seen(base, whole)
    length = [reach(base, whole) - first]
    if _is_an_empty_input(base):
        around = _copy_by_aten(memory, length, [1], None if first == start else first)
    else:
        around = view_of(memory, length, [1], first - start)
    return view_of(placed(around, [1], first), whole.shape, whole.stride(), start - first)


def _lacks_room(window: Node, base: Node, memory: ir.TensorBox, start: Any) -> bool:
    """torch clones a mutated base from its storage's start, and a new buffer has no offset."""
    is_cloned = all(user.target is torch.ops.aten.clone.default for user in window.users)
    if base.op == "placeholder" or not is_cloned or was_traced_as_view(window):
        return False
    memory.realize()
    _, layout = ir.as_storage_and_layout(memory)
    return not V.graph.sizevars.statically_known_geq(layout.offset, start)


def _lower(original: Function, *args: Any, storage_offset: Any = None, **kwargs: Any) -> Any:
    node = V.graph.current_node
    base = EAGER.base(node.args[0]) if is_window(node) else None
    extra = {} if storage_offset is None else {"storage_offset": storage_offset}
    if kwargs or base is None or held(base) is None:
        return original(*args, **extra, **kwargs)
    x, (size, stride, *rest) = args[0], args[2 if node.target is SCATTER else 1 :]
    if node.target is not SCATTER and base is node.args[0] and _is_an_empty_input(base):
        record.note("view.as_strided", node, "reads the memory of an empty input", True)
        return _copy_by_aten(*args, **extra)
    whole, part = seen_by(node, base), seen_by(node, node.args[0])
    offset = rest[0] if rest else storage_offset
    offset = expr(part.storage_offset() if offset is None else offset)
    start = expr(whole.storage_offset())
    memory = force(held(base), whole.stride())
    if base is not node.args[0] or is_slice(whole):
        what = "counts in the memory of its base, as in eager"
        record.note("view.as_strided", node, what, node.target is SCATTER and is_slice(whole))
    if node.target is not SCATTER:
        if _lacks_room(node, base, memory, start):
            memory = placed(memory, whole.stride(), start)
        window = view_of(memory, size, stride, offset - start, x.get_dtype())
        return lowering.clone(window) if node.target is COPY else window
    if is_slice(whole) and not sees_around(base):
        memory = placed(memory, whole.stride(), start)
    elif is_slice(whole):
        memory = _with_surroundings(base, whole, memory)
    else:
        memory = force(ir.ExternKernel.copy_input(memory), whole.stride())
    write(args[1], view_of(memory, size, stride, offset - start, x.get_dtype()))
    if base is node.args[0]:
        return memory
    inset = expr(part.storage_offset()) - start
    return view_of(memory, part.shape, part.stride(), inset, x.get_dtype())


def install(edit: Edit) -> None:
    need_own_memory(edit)
    restrain_passes(edit)
    edit.register(REQUIRE, _require)
    for op in (READ, COPY, SCATTER):
        edit.wrap(lowering.lowerings, op, _lower)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        return (x + 1)[:, 2:].as_strided((2, 2), (6, 1)) * 2

    return Demo(fn, [(rand(device, 4, 6),)])
