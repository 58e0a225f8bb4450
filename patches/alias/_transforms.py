"""The stretches of a graph of Dynamo's that `vmap`, `grad`, `jvp` or their kin hold together.

Their tensors cannot be the inputs or results of a compiled graph, so no part may end inside one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

_OPENS = ("_increment_nesting", "_enter_dual_level", "_saved_tensors_hooks_disable")
_CLOSES = ("_decrement_nesting", "_exit_dual_level", "_saved_tensors_hooks_enable")


def is_transformed(node: Node) -> bool:
    values = tree_leaves(node.meta.get("example_value"))
    return any(isinstance(x, Tensor) and is_functorch_wrapped_tensor(x) for x in values)


def stretches(calls: Sequence[Node]) -> Iterator[list[Node]]:
    """Each lasts until its last tensor has been used: `vjp` keeps some for later."""
    depth, awaited, stretch = 0, set[Node](), []
    for node in calls:
        name = str(getattr(node.target, "__name__", ""))
        depth += name.endswith(_OPENS)
        if depth or awaited:
            stretch.append(node)
        depth -= bool(depth) and name.endswith(_CLOSES)
        awaited.discard(node)
        if stretch and is_transformed(node):
            awaited.update(node.users)
        if stretch and not (depth or awaited):
            yield stretch
            stretch = []
    if stretch:
        yield stretch
