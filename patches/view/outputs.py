"""A compiled function returns other strides than eager: permuted, compacted or padded.

Inductor holds a result to eager's strides unless they have an unbacked size in them. For a view it
keeps only their order, and leaves the base free. And it takes "eager's" from a graph that
padding of matmuls may have changed already. Here a product that is returned is not padded.

https://github.com/pytorch/pytorch/pull/180495
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch._inductor import config, freezing
from torch._inductor.fx_passes import pad_mm
from torch._inductor.graph import GraphLowering
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

from ...base import record
from ...base.edit import Edit, Function
from ...base.examples import is_unbacked
from ...base.layouts import is_dense, is_slice, is_strided, same_layout
from .._analysis import traced
from .._analysis.aliases import NOW
from .._analysis.traced import EAGER
from .._hooks.lowering import REQUIRE, Requirement, of_use
from .._infra.demo import Demo, masks, rand


def _lies_otherwise_in_its_argument(node: Node, like: Tensor) -> bool:
    """Inductor may have made the op, and those before it, updates of a slice."""
    while isinstance(node.target, OpOverload) and node.target._schema.is_mutable:
        if (home := NOW.source(node)) is None:
            break
        if not same_layout(like, home.meta["val"]):
            return True
        node = home
    return False


def _for_the_caller(graph: GraphLowering, node: Node, output: Node) -> Iterator[Requirement]:
    def layout(each: Node) -> Any:
        # Gradients may come in any order of strides, in eager too: autograd lays them out again.
        return each.meta.get("val") if graph.is_backward else traced.value(each)

    like, base, reason = layout(node), EAGER.base(node), "it is returned"
    unbacked = is_unbacked(like.stride())
    if config.pad_outputs:
        if unbacked:
            yield Requirement(node, like, reason, output, one_use=True, exact=False)
        return
    usual = not unbacked and same_layout(like, node.meta["val"])
    if base is node:
        if not usual or _lies_otherwise_in_its_argument(node, like):
            yield Requirement(node, like, reason, output, one_use=True)
        return
    alone = sum(user is output for _, user in EAGER.readers(base)) == 1
    usual = usual and alone and is_dense(like) and not is_slice(like)
    for each in of_use(node, output, reason, layout):
        yield each._replace(routine=usual)


def _require(graph: GraphLowering) -> Iterator[Requirement]:
    output = graph.module.graph.output_node()
    for node in output.all_input_nodes:
        if not is_strided(value := node.meta.get("val")):
            continue
        if graph.is_const_graph:
            for each in of_use(node, output, "the main graph takes a folded constant to have them"):
                yield each._replace(
                    routine=is_dense(value) and same_layout(value, traced.value(node))
                )
        elif node in graph.user_visible_output_strides:
            yield from _for_the_caller(graph, node, output)
        # Backward is told the real strides of what is saved for it only if they are backed, and
        # channels-last would put any size but the first into them.
        elif is_unbacked((*value.stride(), *value.shape[1:])):
            yield Requirement(node, value, "they hold a data-dependent size", output, one_use=True)


def _before_freezing(original: Function, gm: GraphModule) -> None:
    """torch's way to keep the outputs' strides cannot name an unbacked size. The pins can."""
    values = (node.meta.get("val") for node in gm.graph.output_node().all_input_nodes)
    if not any(is_strided(value) and is_unbacked(value.stride()) for value in values):
        original(gm)


def _should_pad(
    original: Function, match: Any, mat1: Any, mat2: Any, *args: Any, **kwargs: Any
) -> bool:
    """A product with padded rows would have to be copied out of them, and be held twice."""
    node, width = match.output_node(), pad_mm.get_alignment_size(mat2)
    inner = [mat2.size(-1), *mat1.shape[1:-1]]  # padding the outermost size moves no element
    if (
        config.pad_outputs
        or node.meta.get("partitioner_tag") == "is_backward"
        or not any(pad_mm.get_padded_length(size, width) for size in inner)
        or not EAGER.is_returned(node)
    ):
        return original(match, mat1, mat2, *args, **kwargs)
    if pad_mm.can_pad(mat1, mat2, *args, **kwargs):
        record.note("view.outputs", node, "is not padded, because it is returned")
    return False


def install(edit: Edit) -> None:
    edit.need(pad_mm, "can_pad", "get_alignment_size", "get_padded_length")
    edit.wrap(pad_mm, "should_pad", _should_pad)
    edit.need(GraphLowering, "is_backward", "is_const_graph")
    edit.wrap(freezing, "enforce_output_layout", _before_freezing)
    edit.register(REQUIRE, _require)


SYMPTOM = "wrong strides"


def demo(device: str) -> Demo:
    def fn(x: Tensor, keep: Tensor) -> Tensor:
        return x[keep].t().contiguous()

    return Demo(fn, [(rand(device, 8, 6), keep) for keep in masks(device, 8, 4, 6)])
