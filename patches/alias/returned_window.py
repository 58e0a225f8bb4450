"""A returned `as_strided` view passes gradients to elements outside the view it was cut from.

Eager's gradient goes through that view. If its sizes are symbolic, AOTAutograd skips it, and cuts
the result straight from the base. Here the view is returned, and the window cut after the graph.
"""

from __future__ import annotations

from torch import Tensor

from ...base.edit import Edit
from .._analysis.names import name_of
from .._hooks.dynamo import CAPTURED, Captured, is_written, values_of
from .._infra.demo import Demo, rand
from ._parts import keep_outside


def _would_be_skipped(source: Tensor) -> bool:
    """After an update, eager skips it too."""
    is_tracked_view = source._base is not None and source.requires_grad
    return is_tracked_view and source._has_symbolic_sizes_strides and not is_written(source)


def _cut_outside(graph: Captured) -> None:
    output = graph.gm.graph.output_node()
    for node in output.all_input_nodes:
        if not node.op.startswith("call") or name_of(node) != "as_strided" or len(node.users) > 1:
            continue
        source = node.all_input_nodes[0]
        if source.op != "placeholder" and any(map(_would_be_skipped, values_of(source))):
            output.prepend(node)
            keep_outside(node, "alias.returned_window", "is cut after the compiled graph")


def install(edit: Edit) -> None:
    edit.register(CAPTURED, _cut_outside)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> tuple[Tensor, Tensor]:
        return x[: x.size(0) // 2].as_strided((5,), (1,)), x.sin()

    return Demo(fn, [(rand(device, 6, grad=True),)], dynamic=True)
