"""A compiled function returns other strides than eager: permuted, compacted or padded.

Inductor holds a result to eager's strides unless they have an unbacked size in them. For a view it
keeps only their order, and leaves the base free. And it takes "eager's" from a graph that
padding of matmuls may have changed already.

https://github.com/pytorch/pytorch/issues/180495
"""

from __future__ import annotations

from typing import Any

from torch._inductor import config, freezing
from torch._inductor.graph import GraphLowering
from torch.fx import Node

from .._hooks import traced
from .._hooks.lowering import lower_pinned, need_pinning
from .._infra.demo import Demo, masks, rand
from .._infra.edit import Edit, Function
from .._strides.examples import is_unbacked
from .._strides.layouts import is_strided, same_layout


def _run_node(original: Function, self: Any, n: Node) -> Any:
    current = n.meta.get("val")
    if not is_strided(current):
        return original(self, n)
    visible = self.user_visible_output_strides
    is_view = traced.source(n) is not None
    pairs = [(n, user) for user in n.users] if is_view else traced.readers(n)
    outputs = [view for view, user in pairs if user.op == "output"]
    seen = any(view in visible for view in outputs)
    if not outputs:
        return original(self, n)
    if self.is_const_graph:  # the main graph takes a folded constant to have eager's strides
        return lower_pinned(original, self, n, traced.value(n))
    # Gradients may come in any order of strides, in eager too: autograd lays them out again.
    like = traced.value(n) if seen and not self.is_backward else current
    if seen and config.pad_outputs:
        pin = n in outputs and is_unbacked(like.stride())
    elif seen:
        pin = is_view or outputs != [n] or is_unbacked(like.stride())
        pin = pin or not same_layout(like, current)
    else:  # saved for backward, which is told the real strides only if they are backed
        # Channels-last would put any size but the first into them.
        pin = n in outputs and is_unbacked((*like.stride(), *like.shape[1:]))
    if not pin:
        return original(self, n)
    if n in visible:
        visible[n] = ()  # nothing is left for torch to require
    return lower_pinned(original, self, n, like, allow_padding=seen and config.pad_outputs)


def _before_freezing(original: Function, gm: Any) -> None:
    """torch's way to keep the outputs' strides cannot name an unbacked size. The pins can."""
    values = (node.meta.get("val") for node in gm.graph.output_node().all_input_nodes)
    if not any(is_strided(value) and is_unbacked(value.stride()) for value in values):
        original(gm)


def install(edit: Edit) -> None:
    edit.wrap(freezing, "enforce_output_layout", _before_freezing)
    need_pinning(edit)
    edit.wrap(GraphLowering, "run_node", _run_node)


def demo(device: str) -> Demo:
    def fn(x: Any, keep: Any) -> Any:
        return x[keep].t().contiguous()

    return Demo(fn, [(rand(device, 8, 6), keep) for keep in masks(device, 8, 4, 6)])
