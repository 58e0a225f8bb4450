"""With dynamic sizes, backward fails a stride assertion at the second shape.

Inductor may save a slice or a broadcast without its gaps. Backward is told its new strides as plain
numbers, those of the first call. Here it is told their formulas, as it is under DDP.
"""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch._guards import TracingContext
from torch._inductor import ir, output_code
from torch._inductor.graph import GraphLowering
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ...base import record
from ...base.edit import Edit, Function
from ...base.examples import example
from ...base.layouts import agree, is_strided
from .._infra.demo import Demo, rand
from .._lowering.force import expr
from .._lowering.order import guess


def _as_formulas(original: Function, /, *args: Any, **kwargs: Any) -> None:
    if (context := TracingContext.try_get()) is None:
        return original(*args, **kwargs)
    before, context.fakify_first_call = context.fakify_first_call, True
    try:
        return original(*args, **kwargs)
    finally:
        context.fakify_first_call = before


def _has_other_formulas(node: Any, saved: Any) -> bool:
    value = node.meta.get("val") if isinstance(node, Node) else None
    strides = saved.maybe_get_stride() if isinstance(saved, ir.IRNode) else None
    if not (is_strided(value) and strides and any(expr(each).free_symbols for each in strides)):
        return False
    return not agree(example(value.shape), example(value.stride()), [*map(guess, strides)])


def _output(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    nodes = () if self.is_inference or self.is_backward else tree_leaves(self.current_node.args)
    for node, saved in zip(nodes, self.graph_outputs, strict=False):
        if node not in self.user_visible_output_strides and _has_other_formulas(node, saved):
            record.note("view.saved_strides", node, "is saved with strides that follow its sizes")


def install(edit: Edit) -> None:
    edit.need(TracingContext, "fakify_first_call")
    edit.need(GraphLowering, "is_inference", "is_backward", "graph_outputs")
    edit.wrap(output_code, "set_tracing_context_output_strides", _as_formulas)
    edit.wrap(GraphLowering, "output", _output)


SYMPTOM = "crash: expected size ..., stride ..."


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        return F.max_pool3d(x.sin()[None, ..., ::2], 2)

    turned = [rand(device, 6, 4, 4, n).permute(3, 2, 1, 0) for n in (5, 7)]
    return Demo(fn, [(x.requires_grad_(),) for x in turned], dynamic=True)
