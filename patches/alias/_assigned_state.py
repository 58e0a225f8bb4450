"""A package cannot give a parameter or a buffer another storage, as `x.data = y` does.

Where the program cannot tell, `x` gets the values by `copy_`, as with export's `self.buffer = y`.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch.fx import GraphModule, Node

from ...base.edit import Edit
from .._analysis.aliases import NOW
from .._analysis.stride_uses import argument
from .._analysis.traits import Trait, has
from .._hooks.exporting import FINISHED

aten = torch.ops.aten
FITS = "strideguard_fits_the_old_storage"  # on the `set_` of such an assignment


def _can_copy(assignment: Node, user_inputs: Collection[str]) -> bool:
    """Whether no view of the old memory is used later, and neither side is updated later."""
    old, new = (NOW.base(argument(assignment, n)) for n in (0, 1))
    is_state = old.op == "placeholder" and old.name not in user_inputs
    is_itself = all(has(n.target, Trait.WRITES) for n in NOW.chain(assignment)[:-1])
    if not (is_state and is_itself and new.op != "placeholder"):
        return False
    later = (user for node in (assignment, new) for _, user in NOW.readers(node))
    return not any(user > assignment for _, user in NOW.readers(old, assignment)) and not any(
        user > assignment and has(user.target, Trait.WRITES) for user in later
    )


def _copy_into_state(gm: GraphModule, user_inputs: Collection[str]) -> None:
    for node in gm.graph.find_nodes(op="call_function", target=aten.set_.source_Tensor):
        if node.meta.pop(FITS, False) and _can_copy(node, user_inputs):
            node.target = aten.copy_.default
            gm.recompile()


def install(edit: Edit) -> None:
    edit.register(FINISHED, _copy_into_state)
