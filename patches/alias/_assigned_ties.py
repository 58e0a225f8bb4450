"""The `copy_` that export makes of an assignment also overwrites the buffer's views and twins.

Eager's assignment parts it from them, so here the module is exported again with a clone in its
place. If an update reaches one through the other first, the first call is unlike the rest.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram, _trace
from torch.fx import Node
from torch.nn import Module

from ...base import record
from ...base.edit import Edit, Function
from ...base.layouts import is_strided
from .._analysis.subgraphs import Use, uses_of
from .._hooks.dynamo import calls_in
from ._assigned_state import DATA, how_assigned
from ._sharing import overlapping, storage_of


class _Tie(NamedTuple):
    name: str
    others: list[str]
    is_of_data: bool  # so that each name of that object follows


def _inputs(program: ExportedProgram) -> dict[str, Node]:
    nodes = zip(program.graph_signature.input_specs, program.graph.nodes, strict=False)
    return {spec.target: node for spec, node in nodes if spec.target}


def _ties(program: ExportedProgram) -> Iterator[_Tie]:
    if not any(how_assigned(node) for _, node in calls_in(program.graph_module)):
        return
    state = {n: x for n, x in (program.state_dict | program.constants).items() if is_strided(x)}
    for name, node in _inputs(program).items():
        ways = {how_assigned(use.op) for use in uses_of(node) if use.may_write} - {None}
        if ways and name in state:
            follow = [n for n, x in state.items() if DATA in ways and x is state[name]]
            rest = (n for n in state if n not in (name, *follow))
            if others := [n for n in rest if _overlap(state[n], state[name])]:
                yield _Tie(name, others, DATA in ways)


def _overlap(a: Tensor, b: Tensor) -> bool:
    return storage_of(a) == storage_of(b) and any(overlapping([a, b]))


def _untie(stack: ExitStack, mod: Module, tie: _Tie) -> None:
    path, _, key = tie.name.rpartition(".")
    owner = mod.get_submodule(path)
    old = getattr(owner, key)
    new = old.detach().clone().requires_grad_(old.requires_grad)
    new = torch.nn.Parameter(new, old.requires_grad) if type(old) is torch.nn.Parameter else new
    tables = (t for each in mod.modules() for t in (each._parameters, each._buffers, vars(each)))
    slots = ((table, n) for table in tables for n, x in table.items() if x is old)
    for table, name in [*slots] if tie.is_of_data else [(owner._buffers, key)]:
        stack.callback(table.__setitem__, name, old)
        table[name] = new
    record.note("alias.exported_data", tie.name, f"is parted from {tie.others[0]}")


def _until_assigned(node: Node) -> list[Use]:
    uses = sorted(uses_of(node))
    return [*takewhile(lambda use: not (use.may_write and how_assigned(use.op)), uses)]


def _crossing(assigned: list[Use], other: list[Use]) -> Node | None:
    """An update of the one that is assigned stays in the other for later calls too."""
    kept = (use for use in assigned if other)
    seen = (use for use in other if assigned and use.path < assigned[-1].path)
    return next((use.op for use in (*kept, *seen) if use.may_write), None)


def _export(original: Function, mod: Module, *args: Any, **kwargs: Any) -> ExportedProgram:
    program = original(mod, *args, **kwargs)
    if not (ties := [*_ties(program)]):
        return program
    with ExitStack() as stack:
        for tie in ties:
            _untie(stack, mod, tie)
        program = original(mod, *args, **kwargs)
    inputs = _inputs(program)
    for name, other in ((tie.name, n) for tie in ties for n in tie.others if n in inputs):
        if write := _crossing(_until_assigned(inputs[name]), _until_assigned(inputs[other])):
            raise RuntimeError(
                f"strideguard: {record.line_of(write)}: this updates memory that {name} shares "
                f"with {other} only until {name} is assigned, so one graph cannot serve every "
                "call. Register a clone, or assign with `copy_`."
            )
    return program


def install(edit: Edit) -> None:
    edit.wrap(_trace, "_export_for_training", _export)
