"""Backward overwrites a result of forward, an input, or what it still needs itself.

It may reuse the memory of what was saved for it, unless that is shared, which torch asks of the
fake tensors. They do not tell once a copy has been dropped, nor that the new value of an input
will be made in place. Here the graph is asked too. And a subgraph, as of `nested_compile_region`
or a loop, takes the outer graph's list for its own inputs.
"""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor
from torch._functorch._aot_autograd import graph_compile
from torch._inductor.fx_passes import post_grad
from torch._inductor.graph import GraphLowering
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from ...base import record
from ...base.edit import Edit, Function
from .._analysis.aliases import NOW
from .._analysis.stride_uses import argument
from .._analysis.traits import Trait, has
from .._infra.demo import Demo, rand
from ._graphs import input_writes, is_input
from ._in_place import may_go_in_place

_NAME = "alias.donation"


def _may_be_made_in_place(node: Node) -> bool:
    """A no-op counts, since it may be dropped from such an op."""
    call = node.all_input_nodes[0] if node.target is operator.getitem else node
    return (
        may_go_in_place(call)
        or has(call.target, Trait.KEEPS_LAYOUT)
        or call.target in post_grad.noop_registry
    )


def _donated(
    original: Function, fw_module: GraphModule, bw_module: GraphModule, fw_metadata: Any
) -> list[int]:
    donated = original(fw_module, bw_module, fw_metadata)
    results = tree_leaves(fw_module.graph.output_node().args)
    saved = results[fw_metadata.tensors_saved_for_backwards_slice]
    shown = {
        NOW.base(node) for node in results[: fw_metadata.num_forward] if isinstance(node, Node)
    }
    new_values = (NOW.base(argument(write, 1)) for write in input_writes(fw_module.graph))
    shown.update(filter(_may_be_made_in_place, new_values))
    free = []
    for place in donated:
        node = saved[place - fw_metadata.num_symints_saved_for_bw]
        if NOW.base(node) in shown or is_input(NOW.base(node)):
            record.note(_NAME, node, "is not reused by backward, since the caller has it")
        else:
            free.append(place)
    return free


def _make_subgraph(
    original: Function, self: Any, gm: GraphModule, *args: Any, **kwargs: Any
) -> Any:
    subgraph = original(self, gm, *args, **kwargs)
    inputs = gm.graph.find_nodes(op="placeholder")
    if subgraph.is_backward and min(subgraph.bw_donated_idxs or [len(inputs)]) < len(inputs):
        record.note(_NAME, self.current_node, "does not reuse the memory of its operands")
    subgraph.bw_donated_idxs = None
    return subgraph


def install(edit: Edit) -> None:
    edit.need(GraphLowering, "bw_donated_idxs", "is_backward")
    edit.need(post_grad, "noop_registry")
    edit.wrap(GraphLowering, "make_subgraph", _make_subgraph)
    edit.wrap(graph_compile, "collect_bw_donated_buffer_idxs", _donated)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        y = (x @ weight).clone()
        return y.sin(), y[None]

    return Demo(fn, [(rand(device, 4, 6, grad=True), rand(device, 6, 5))])
