"""Has generated code get an input's own memory on a GPU, if a window sees more than its elements.

Under CUDA graphs, and for an input that is not aligned, it would get a copy of just the elements.
"""

from __future__ import annotations

from torch._inductor.graph import GraphLowering, SubgraphLowering
from torch._inductor.utils import is_gpu
from torch.fx import Node

from ...base import record
from ...base.edit import Edit
from ...base.layouts import is_slice, is_strided
from .._analysis import traced

_REASON = "an as_strided view reaches beyond the elements of an input"


def _inputs(graph: GraphLowering) -> list[Node]:
    return graph.module.graph.find_nodes(op="placeholder")


def _is_a_slice(node: Node) -> bool:
    return is_strided(value := traced.value(node)) and is_slice(value)


def keep_in_place(graph: GraphLowering, given: Node, window: Node) -> None:
    if not is_gpu(traced.value(given).device.type):
        return
    kept = [given]
    while isinstance(graph, SubgraphLowering):  # any slice may be what a subgraph is given
        graph.unaligned_buffers.update(graph.qualify_name(node.target) for node in kept)
        graph = graph.parent
        kept = list(filter(_is_a_slice, _inputs(graph)))
    graph.unaligned_buffers.update(str(node.target) for node in kept)
    graph.disable_cudagraphs_reason = _REASON
    if to_align := graph.inputs_to_check:  # the compiled graph takes this very list
        to_align[:] = [n for n in to_align if _inputs(graph)[n] not in kept]
    what = "needs the memory around its input, which keeps the graph out of CUDA graphs"
    record.note("view.as_strided", window, what)


def need_own_memory(edit: Edit) -> None:
    edit.need(GraphLowering, "unaligned_buffers", "disable_cudagraphs_reason", "inputs_to_check")
    edit.need(SubgraphLowering, "parent", "qualify_name")
