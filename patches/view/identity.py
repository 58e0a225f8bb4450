"""`x * 1` or `x + 0` of a slice and the slice itself get each other's strides.

Inductor puts the operand in the place of such an op without looking at strides, and gives it the
op's traced layout. Here the op stays if the two lie differently, and something can tell.
"""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor
from torch._inductor.fx_passes import joint_graph
from torch.fx import Graph, GraphModule, Node

from ...base import record
from ...base.edit import Edit, Function
from ...base.examples import example
from ...base.layouts import is_strided, same_layout
from .._analysis.traced import EAGER
from .._infra.demo import Demo, rand
from .._restride.removal import gives_a_result_its_strides, is_seen, reads_strides

aten = torch.ops.aten
_NEUTRAL = {aten.add.Tensor: 0, aten.sub.Tensor: 0, aten.mul.Tensor: 1, aten.div.Tensor: 1}


def _operands(graph: Graph, zeros: Container[Node], ones: Container[Node]) -> dict[Node, Node]:
    """For each op that torch may take for an identity, what would stand in for it."""
    found = {}
    for target, neutral in _NEUTRAL.items():
        for node in graph.find_nodes(op="call_function", target=target):
            for operand, other in (node.args, node.args[::-1]) if len(node.args) == 2 else ():
                constant = isinstance(other, Node) and other in (zeros, ones)[neutral]
                literal = isinstance(other, int | float) and other == neutral
                if isinstance(operand, Node) and (constant or literal):
                    found[node] = operand
    return found


def _matters(node: Node, operand: Node, identities: dict[Node, Node]) -> bool:
    result, source = node.meta.get("val"), operand.meta.get("val")
    if not (is_strided(result) and is_strided(source)):
        return False
    users = [user for each in (node, operand) for _, user in EAGER.readers(each)]
    if EAGER.source(operand) is not None and any(map(reads_strides, users)):
        return True  # a window on the operand may reach into its base
    if same_layout(result, source) and example([source.storage_offset()]) == [0]:
        return False
    chained = any(user is not node and user in identities for user in users)
    return chained or any(is_seen(n) or gives_a_result_its_strides(n) for n in (node, operand))


def _remove_no_ops(
    original: Function, gm: GraphModule, zeros: Container[Node], ones: Container[Node]
) -> Any:
    identities = _operands(gm.graph, zeros, ones)
    kept = {n: n.target for n, operand in identities.items() if _matters(n, operand, identities)}
    for node in kept:
        record.note("view.identity", node, "stays, because its operand lies otherwise", True)
        node.target = aten.maximum.default  # any op that the pass does not look for
    inputs = {n: dict(n.meta) for n in identities.values() if n.op == "placeholder"}
    try:
        return original(gm, zeros, ones)
    finally:
        for node, meta in inputs.items():  # an input, or an incoming gradient, lies as it did
            if is_strided(was := meta.get("val")) and not same_layout(was, node.meta["val"]):
                record.note("view.identity", node, "keeps its strides when an op on it is dropped")
            node.meta.update(meta)
        for node, target in kept.items():
            node.target = target


def install(edit: Edit) -> None:
    edit.wrap(joint_graph, "remove_no_ops", _remove_no_ops)


SYMPTOM = "wrong strides"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> tuple[Tensor, Tensor]:
        window = (x @ x.t())[:, ::2]
        return window, window + torch.zeros_like(window)

    return Demo(fn, [(rand(device, 4, 6),)])
