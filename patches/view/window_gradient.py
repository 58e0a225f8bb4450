"""An `as_strided` view that leaves the view it was cut from loses gradients once they are updated.

After an update, eager cuts such a view from their base again, and every element gets its gradient.
The trace repeats the ops that made it, and so passes through the narrower view. Here it is cut
from the base too.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.fx import Interpreter, Node
from torch.utils._pytree import tree_leaves

from ...base import record
from ...base.edit import Edit
from ...base.layouts import is_strided, window_of
from ...base.overlap import lies_within
from .._analysis.names import is_in_place, name_of
from .._hooks.interpreter import AROUND, Run, run_with
from .._infra.demo import Demo, rand

_VERSION = "_strideguard_cut_at"


def _leaves(view: Tensor, source: Tensor) -> bool:
    """With symbolic sizes it may, and to cut from the base is right for one that does not."""
    symbolic = view._has_symbolic_sizes_strides or source._has_symbolic_sizes_strides
    return symbolic or not lies_within(window_of(view), window_of(source))


def _from_base(view: Tensor) -> Tensor:
    base: Any = view._base
    return base.as_strided(view.shape, view.stride(), view.storage_offset())


def _cut_again(interpreter: Interpreter, node: Node, run: Run) -> Any:
    given = {each: interpreter.env[each] for each in node.all_input_nodes}
    windows = {
        each: x for each, x in given.items() if isinstance(x, Tensor) and hasattr(x, _VERSION)
    }
    updated = node.all_input_nodes[0] if is_in_place(node) else None
    again = {
        each: _from_base(x)
        for each, x in windows.items()
        if x.requires_grad and (each is updated or x._version != getattr(x, _VERSION))
    }
    if again:
        record.note("view.window_gradient", node, "passes its gradient to all that its view shows")
    result = run_with(interpreter, again, run)
    source = next(iter(given.values()), None)
    if (
        (windows or name_of(node) == "as_strided")
        and is_strided(source)
        and source._base is not None
    ):
        for view in filter(is_strided, tree_leaves(result)):
            is_view = view._base is source._base and view.dtype == source._base.dtype
            if is_view and not again and (hasattr(source, _VERSION) or _leaves(view, source)):
                setattr(view, _VERSION, view._version)
    return result


def install(edit: Edit) -> None:
    edit.register(AROUND, _cut_again)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        y = x * 2
        window = y[:3].as_strided((6,), (1,))
        y.mul_(3)
        return window * 1.5

    return Demo(fn, [(rand(device, 8, grad=True),)])
