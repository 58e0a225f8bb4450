"""A reshape of a shared, non-contiguous buffer reads the wrong elements.

The view is worked out from the buffer's strides while these are still open, and the buffer is
later padded or put in another order. Strides that a view has relied on are now final.

https://github.com/pytorch/pytorch/pull/192575
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch._inductor import ir
from torch._inductor.virtualized import V

from ...base import record
from ...base.edit import Edit, Function
from .._infra.demo import PADDING, Demo, rand


def _create(original: Function, cls: type, x: ir.TensorBox, new_size: Any) -> Any:
    view = original(cls, x, new_size)
    if view is not x and isinstance(view, ir.ReinterpretView):
        layout = view.data.get_layout()
        if isinstance(layout, ir.FlexibleLayout):
            ir.as_storage_and_layout(view.data, exact_strides=layout.stride)
            what = "settles the strides of the buffer that it is a view of"
            record.note("view.freeze", V.graph.current_node, what)
    return view


def install(edit: Edit) -> None:
    edit.need(ir, "ReinterpretView", "FlexibleLayout", "as_storage_and_layout")
    edit.wrap(ir.View, "create", _create)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> tuple[Tensor, Tensor]:
        y = x.sigmoid()
        return y.sum(1), y.view(1, 2, 4, 33, 35).transpose(1, 2).reshape(1, 8, 33, 35) + 1

    return Demo(fn, [(rand(device, 1, 8, 33, 35, last=True),)], config=PADDING)
