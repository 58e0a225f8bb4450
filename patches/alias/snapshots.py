"""A custom op or Triton kernel that mutates a tensor is handed it again, in place of its copy.

For `op(x, x.clone())`, Inductor drops the copy and then lets the op update `x` in place, so it
reads what it has just written. A dropped copy of a slice also shows the slice's storage offset, to
such an op or to the caller.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.utils._pytree import tree_leaves

from ...base import record
from ...base.edit import Edit
from ...base.layouts import is_slice
from .._analysis import traced
from .._analysis.aliases import NOW
from .._hooks.noops import KEEP
from .._hooks.passes import JOINT, REINPLACE
from .._infra.demo import Demo, ops, rand
from .._restride.removal import is_seen
from ._graphs import copy_of, is_tensor
from ._in_place import STAND_INS, updated_by

_NAME = "alias.snapshots"
_SHARED = "strideguard_shared"


def _calls(graph: Graph) -> list[Node]:
    return [n for op in STAND_INS for n in graph.find_nodes(op="call_function", target=op)]


def _arguments(call: Node) -> list[Any]:
    return tree_leaves(dict(call.kwargs))


def _in_updated_memory(call: Node) -> set[int]:
    """The positions of its tensors that lie in what it writes to."""
    updated = {NOW.base(each) for each in tree_leaves(updated_by(call)) if is_tensor(each)}
    return {
        n
        for n, each in enumerate(_arguments(call))
        if is_tensor(each) and NOW.base(each) in updated
    }


def _remember(graph: Graph) -> None:
    for call in _calls(graph):
        call.meta.setdefault(_SHARED, _in_updated_memory(call))


def _part_again(graph: Graph) -> None:
    for call in _calls(graph):
        now = _in_updated_memory(call)
        if merged := now - call.meta.get(_SHARED, now):
            each = iter(
                copy_of(node, call) if n in merged else node
                for n, node in enumerate(_arguments(call))
                if isinstance(node, Node)
            )
            call.kwargs = map_arg(call.kwargs, lambda _, each=each: next(each))
            op = call.args[0] if call.args else call
            record.note(_NAME, op, "is handed the copy that it gets in eager", True, at=call)


def _has_its_own_offset(copy: Node, source: Node) -> bool:
    is_copy = NOW.source(copy) is None and is_tensor(source)
    if keep := is_copy and is_slice(traced.value(source)) and is_seen(copy):
        record.note(_NAME, copy, "stays, because its source is a slice", True)
    return keep


def install(edit: Edit) -> None:
    edit.register(JOINT, _remember)
    edit.register(REINPLACE, _part_again)
    edit.register(KEEP, _has_its_own_offset)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    sense = ops().sense

    def fn(x: Tensor) -> Tensor:
        return sense(x[3:].clone())

    return Demo(fn, [(rand(device, 10),)])
