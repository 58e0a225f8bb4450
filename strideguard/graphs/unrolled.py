"""A graph as it is run in eager: with its control flow and regions as plain Python.

In eager, torch traces their bodies for backward, with the very strides that are in doubt, and runs
them where no dispatch mode sees them. Its `flex_attention` reads no block lists.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.fx import GraphModule

from .captured import copy_of


def _cond(pred: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
    return (if_true if pred else if_false)(*operands)


def _while_loop(goes_on: Any, body: Any, carried: Any, others: Any) -> Any:
    while goes_on(*carried, *others):
        carried = body(*carried, *others)
    return tuple(carried)


def _region(body: Any, identifier: Any, *operands: Any) -> Any:
    return body(*operands)


def _listed(counts: Tensor, indices: Tensor, width: int) -> Tensor:
    """Returns a table, by batch, head, row and column, of the blocks that are in the lists."""
    is_used = torch.arange(indices.size(-1), device=counts.device) < counts.unsqueeze(-1)
    table = counts.new_zeros(*counts.shape, width + 1, dtype=torch.bool)
    return table.scatter_(-1, indices.where(is_used, width).long().clamp(max=width), True)


def _flex_attention(q: Any, k: Any, v: Any, score_mod: Any, block_mask: Any, *rest: Any) -> Any:
    """Attends as the kernels do: to all of a full block, and by the mask in a partial one."""
    _, _, counts, indices, full_counts, full_indices, *_, rows, columns, mask_mod = block_mask
    width = -(-k.size(-2) // columns)
    tables = [_listed(counts, indices, width)]
    tables += [] if full_counts is None else [_listed(full_counts, full_indices, width)]

    def masked(b: Tensor, h: Tensor, row: Tensor, column: Tensor, *buffers: Any) -> Tensor:
        place = [b, h, row // rows, column // columns]
        partial, *full = (
            torch.ops.aten.index(table, [i % n for i, n in zip(place, table.shape, strict=True)])
            for table in tables
        )
        is_kept = partial & mask_mod(b, h, row, column, *buffers)
        return is_kept | full[0] if full else is_kept

    attend = torch.ops.higher_order.flex_attention
    return attend(q, k, v, score_mod, (*block_mask[:-1], masked), *rest)


_PLAIN = {
    "cond": _cond,
    "while_loop": _while_loop,
    "invoke_subgraph": _region,
    "flex_attention": _flex_attention,
}


def unrolled(gm: GraphModule) -> GraphModule:
    """Returns a plain copy, or the graph itself, if it has no subgraph."""
    bodies = {name: each for name, each in gm.named_children() if isinstance(each, GraphModule)}
    if not bodies:
        return gm
    graph = copy_of(gm.graph)
    for node in graph.nodes:
        if isinstance(node.target, HigherOrderOperator) and not node.kwargs:
            node.target = _PLAIN.get(node.target.name(), node.target)
    plain = GraphModule(gm, graph)
    for name, body in bodies.items():
        setattr(plain, name, unrolled(body))
    return plain
