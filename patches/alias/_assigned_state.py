"""An assignment gives a buffer or a parameter another storage, which a package cannot do.

So export ends the program in a `copy_` for `self.buffer = y`, which also overwrites the old value
where that is returned or assigned. Here those uses get a clone. And `x.data = y` becomes a `copy_`
too, where the program cannot tell.
"""

from __future__ import annotations

from collections.abc import Collection

import torch
from torch.fx import GraphModule, Node

from ...base import record
from ...base.edit import Edit
from ...base.layouts import same_place
from .._analysis.aliases import NOW
from .._analysis.stride_uses import argument
from .._analysis.traits import Trait, has
from .._hooks.exporting import FINISHED
from ._unseen import storages_in

aten = torch.ops.aten
ASSIGNS = "strideguard_assigns"  # in meta["custom"] of a `copy_` that stands for an assignment
NAME, DATA = "name", "data"  # its values: `self.buffer = y` and `x.data = y`
FITS = "strideguard_fits_the_old_storage"  # on the `set_` of such an assignment


def how_assigned(write: Node) -> str | None:
    return write.meta.get("custom", {}).get(ASSIGNS)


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
            node.meta["custom"] = {**node.meta.get("custom", {}), ASSIGNS: DATA}
            gm.recompile()


def _overwrites(copy: Node) -> bool:
    """Export gives an assignment's copy its source's very meta data. `+=` assigns the same."""
    if copy.meta is not getattr(copy.args[1], "meta", None):
        return False
    old, new = (argument(copy, n) for n in (0, 1))
    is_shared = storages_in([old]) == storages_in([new])
    return not (is_shared and same_place(old.meta["val"], new.meta["val"]))


def _cloned(old: Node, before: Node) -> Node:
    with old.graph.inserting_before(before):
        clone = old.graph.call_function(aten.clone.default, (old,))
    clone.meta = {"nn_module_stack": {}, **old.meta, "val": old.meta["val"].clone()}
    clone.meta.pop("unbacked_bindings", None)
    record.note("alias.exported_data", old, "keeps a buffer's old value", copies=True)
    return clone


def _keep_old_values(gm: GraphModule, _: object) -> None:
    found = gm.graph.find_nodes(op="call_function", target=aten.copy_.default)
    if not (copies := [*filter(_overwrites, found)]):
        return
    overwritten, output = storages_in(argument(node, 0) for node in copies), gm.graph.output_node()
    for old in output.all_input_nodes:
        if overwritten & storages_in([old]):
            output.replace_input_with(old, _cloned(old, copies[0]))
    for copy in copies:
        if overwritten & storages_in([argument(copy, 1)]):
            copy.update_arg(1, clone := _cloned(argument(copy, 1), copies[0]))
            copy.meta = clone.meta
        copy.meta = {**copy.meta, "custom": {**copy.meta.get("custom", {}), ASSIGNS: NAME}}
    gm.recompile()


def install(edit: Edit) -> None:
    edit.register(FINISHED, _keep_old_values)
    edit.register(FINISHED, _copy_into_state)
