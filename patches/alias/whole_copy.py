"""A `slice_scatter` of `x` over all of an op's result returns `x` itself, memory and strides.

Inductor drops a slice that takes everything, and makes a copy into a whole buffer by putting the
source in its place. Here the elements are written, if the source lives on or lies otherwise, or
if an earlier write to the buffer would follow it to its new place, and so come too late.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir, lowering
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx import Node

from ...base import record
from ...base.edit import Edit
from ...base.layouts import same_layout
from .._analysis.aliases import NOW
from .._hooks.copies import COPY, Copy
from .._infra.demo import Demo, rand
from .._lowering.force import need_forcing, write
from ._graphs import is_input


def _can_stand_in(source: Node, copy: Node) -> bool:
    base = NOW.base(source)
    is_read_later = any(user > copy for _, user in NOW.readers(base))
    return not (is_input(base) or is_read_later) and same_layout(
        source.meta["val"], copy.meta["val"]
    )


def _needs_writing(copy: Copy) -> bool:
    if copy.node is None:  # as when a custom op's write is copied back
        buffer = copy.first.data.data
        return isinstance(buffer, ir.ComputedBuffer) and buffer.name in V.graph.mutated_buffers
    source = copy.source_node
    return (
        isinstance(source, Node)
        and not is_input(NOW.base(copy.node))
        and not _can_stand_in(source, copy.node)
    )


def _write(copy: Copy) -> Any:
    dst = copy.first
    is_whole = copy.op is torch.ops.aten.copy_.default and isinstance(dst.data, ir.StorageBox)
    if not (is_whole and _needs_writing(copy)):
        return None
    what = "writes into its target, as in eager"
    record.note("alias.whole_copy", V.graph.current_node, what, True)
    values = lowering.to_dtype(lowering.to_device(copy.source, dst.get_device()), dst.get_dtype())
    write(lowering.expand(values, dst.get_size()), dst)
    return dst


def install(edit: Edit) -> None:
    need_forcing(edit)
    edit.need(GraphLowering, "mutated_buffers")
    edit.register(COPY, _write)


SYMPTOM = "wrong strides"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        return x.contiguous().matrix_exp().slice_scatter(x)

    return Demo(fn, [(rand(device, 4, 4).t(),)])
