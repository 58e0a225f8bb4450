"""A value is read after an in-place update of an input that should come later.

A functional graph writes to its inputs at its end, one after another. Once Inductor has dropped a
copy of an input, or computed a result in that input's memory, what still wants that value finds
the next one: `backup.copy_(live); live.mul_(3)` backs up the product. Backward has the same
trouble with what was saved for it. Here such a value is copied first.

https://github.com/pytorch/pytorch/issues/198131
"""

from __future__ import annotations

import collections
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from ...base import record
from ...base.edit import Edit
from ...base.layouts import same_place
from .._analysis.aliases import NOW
from .._analysis.stride_uses import argument
from .._hooks.passes import JOINT, REINPLACE, Repair
from .._infra.demo import Demo, rand
from ._graphs import after, copy_of, input_writes, is_read, is_tensor, updated_outside
from ._in_place import may_go_in_place

_WRITTEN_LATER = "strideguard_written_later"
_WRITTEN_IN_BACKWARD = "strideguard_written_in_backward"
_WHAT = "is copied, because it is read after its memory has been updated"


def _mark_inputs(graph: Graph) -> None:
    for node in updated_outside(graph):
        node.meta[_WRITTEN_LATER] = True


def _mark_written_in_backward(graph: Graph) -> None:
    """Backward has to be saved such an input itself, not a copy."""
    for write in input_writes(graph):
        if write.meta.get("partitioner_tag") == "must_be_in_backward":
            argument(write, 0).meta[_WRITTEN_IN_BACKWARD] = True


def _is_handed_on(view: Node, user: Node) -> bool:
    return user.op == "output" and _WRITTEN_IN_BACKWARD in view.meta


def _late_reads(target: Node, write: Node) -> list[tuple[Node, Node]]:
    held, new = NOW.of(target, until=write), argument(write, 1)
    both = is_tensor(new) and is_tensor(target)
    if both and new in held and same_place(new.meta["val"], target.meta["val"]):
        return []  # the write changes nothing
    late = [(view, user) for view in held for user in view.users if view < write < user]
    late = [pair for pair in late if not _is_handed_on(*pair)]
    return [(view, user) for view, user in late if is_tensor(view) and is_read(user)]


def _copy_for(reads: list[tuple[Node, Node]], before: Any) -> bool:
    copies: dict[Node, Node] = {}
    for view, user in reads:
        if view not in copies:
            copies[view] = copy_of(view, before(view))
            record.note("alias.old_values", view if view.op != "placeholder" else user, _WHAT, True)
        user.replace_input_with(view, copies[view])
    return bool(reads)


def _copy_before_writes(graph: Graph, early: bool) -> bool:
    writes = input_writes(graph)
    counts = collections.Counter(write.args[0] for write in writes)
    changed = False
    for write in writes:
        if counts[write.args[0]] == 1:
            reads = _late_reads(argument(write, 0), write)
            changed |= _copy_for(reads, after if early else lambda _, write=write: write)
    return changed


def _copy_what_is_written_back(graph: Graph) -> None:
    """torch takes an input's memory to be free if it is written at the end, even from itself."""
    for write in input_writes(graph):
        target, new = argument(write, 0), argument(write, 1)
        if new in NOW.of(target, until=write) and any(map(may_go_in_place, target.users)):
            copy = copy_of(new, after(new))
            write.update_arg(1, copy)
            record.note("alias.old_values", write, _WHAT, True)


def _copy_what_is_saved(graph: Graph) -> None:
    inputs = [n for n in graph.find_nodes(op="placeholder") if n.meta.get(_WRITTEN_LATER)]
    output = graph.output_node()
    results, kinds = tree_leaves(output.args), tree_leaves(output.meta.get("desc", ()))
    for node in inputs if len(results) == len(kinds) else ():
        held = {view for view, user in NOW.readers(node) if user is output and is_tensor(view)}
        for n, (view, kind) in enumerate(zip(results, kinds, strict=True)):
            if view in held and "SavedForBackwards" in type(kind).__name__:
                results[n] = copy_of(view, after(view))
                record.note("alias.old_values", results[n], _WHAT, True)
                output.args = (tuple(results),)


def _around_reinplacing(graph: Graph) -> Repair:
    _copy_what_is_saved(graph)
    _copy_what_is_written_back(graph)
    _copy_before_writes(graph, early=True)
    return lambda: _copy_before_writes(graph, early=False)


def install(edit: Edit) -> None:
    edit.register(JOINT, _mark_inputs)
    edit.register(JOINT, _mark_written_in_backward)
    edit.register(REINPLACE, _around_reinplacing)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor, state: Tensor) -> Tensor:
        y = x * (state[1:] + 1).sin()
        state.add_(1)
        return y

    return Demo(fn, [(rand(device, 4, grad=True), rand(device, 5))])
