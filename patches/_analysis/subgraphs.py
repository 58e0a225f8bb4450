"""The bodies of control flow, and of an exported `no_grad` or `autocast` block."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch._ops import HigherOrderOperator
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from ...base.operators import written_values
from .aliases import NOW
from .traits import Trait, has


def bodies_of(call: Node) -> list[GraphModule]:
    names = (str(each.target) for each in call.all_input_nodes if each.op == "get_attr")
    given = (getattr(call.graph.owning_module, name, None) for name in names)
    return [each for each in given if isinstance(each, GraphModule)]


def operands_of(call: Node) -> Iterator[tuple[Node, Node]]:
    """Each input of its bodies, with what the call passes for that. The operands come last."""
    for body in bodies_of(call):
        inputs = body.graph.find_nodes(op="placeholder")
        pairs = zip(inputs[::-1], tree_leaves(call.args)[::-1], strict=False)
        yield from ((inner, outer) for inner, outer in pairs if isinstance(outer, Node))


def _readers(node: Node) -> list[tuple[Node, Node]]:
    """Each (alias, user) pair, also of the aliases that a body returns."""
    found = [*NOW.readers(node)]
    for alias, call in found:
        for inner in (inner for inner, outer in operands_of(call) if outer is alias):
            inside = {each for each, _ in _readers(inner)}
            results = enumerate(tree_leaves(inner.graph.output_node().args))
            places = [(n,) for n, result in results if result in inside]
            found += [p for u in call.users if u.args[1:] in places for p in NOW.readers(u)]
    return found


class Use(NamedTuple):
    path: tuple[Node, ...]  # the calls around the op, then the op; these compare by time
    may_write: bool

    @property
    def op(self) -> Node:
        return self.path[-1]


def _may_write(call: Node, alias: Node) -> bool:
    op: Any = call.target
    if not has(op, Trait.WRITES):
        return isinstance(op, HigherOrderOperator)
    return alias in written_values(op, call.args, call.kwargs)


def uses_of(node: Node) -> Iterator[Use]:
    """Each op that is handed its memory."""
    for alias, call in _readers(node):
        if not bodies_of(call):
            yield Use((call,), _may_write(call, alias))
        for inner in (inner for inner, outer in operands_of(call) if outer is alias):
            yield from (Use((call, *use.path), use.may_write) for use in uses_of(inner))
