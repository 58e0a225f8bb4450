"""For other backends than Inductor: backward recomputes nothing from an input's old value.

The partitioner would save the input itself in place of `x.clone()`, though forward then updates it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch._functorch import partitioners
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ...base import record
from ...base.edit import Edit, Function
from .._analysis.aliases import NOW
from .._analysis.stride_uses import argument
from ._graphs import input_writes, is_backward, updated_outside


def _computed_from(updated: Node) -> Iterator[Node]:
    for _, user in NOW.readers(updated):
        if user.op == "call_function" and NOW.source(user) is None and not is_backward(user):
            yield from user.users if isinstance(user.meta.get("val"), (list, tuple)) else [user]


def _choose(original: Function, joint_graph: Graph, *args: Any, **kwargs: Any) -> Any:
    if not record.thread.in_inductor:
        written = [argument(n, 0) for n in input_writes(joint_graph) if not is_backward(n)]
        for updated in (*written, *updated_outside(joint_graph)):
            for node in _computed_from(updated):
                node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
    return original(joint_graph, *args, **kwargs)


def install(edit: Edit) -> None:
    edit.wrap(partitioners, "choose_saved_values_set", _choose)
