"""A package gives each of a module's tensors memory of its own, so an update misses their views.

That is silent for a plain attribute that is a view of a buffer, and an error for two buffers. Here
the program cuts such views from the one tensor that holds them all.
"""

from __future__ import annotations

import collections
import copy
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._inductor import compile_fx
from torch.fx import GraphModule

from ...base import record
from ...base.edit import Edit, Function
from ...base.layouts import is_dense, is_strided, same_place, window_of
from ...base.overlap import lies_within
from .._analysis.subgraphs import uses_of
from .._infra.demo import Demo, rand
from ._assigned_state import how_assigned
from ._sharing import storage_of


def _wholes(gm: GraphModule) -> Iterator[tuple[str, str]]:
    """Of tensors in a storage that is updated, each name with that of one that holds them all."""
    nodes = gm.graph.find_nodes(op="get_attr")
    state = dict(gm.named_buffers(remove_duplicate=False))
    state |= gm.named_parameters(remove_duplicate=False)
    state |= {node.target: attrgetter(node.target)(gm) for node in nodes}
    groups: dict[int, dict[str, Tensor]] = collections.defaultdict(dict)
    for name, x in state.items():
        if type(x) in (Tensor, torch.nn.Parameter) and is_strided(x):
            groups[storage_of(x)][name] = x
    for group in (group for group in groups.values() if len(group) > 1):
        uses = (use for node in nodes if node.target in group for use in uses_of(node))
        writes = [use.op for use in uses if use.may_write]
        # An assignment unties them.
        if writes and not any(map(how_assigned, writes)):
            holders = (name for name, x in group.items() if _holds(x, group.values()))
            if whole := next(holders, None):
                yield from ((name, whole) for name in group if name != whole)


def _holds(whole: Tensor, parts: Iterable[Tensor]) -> bool:
    return is_dense(whole) and all(
        x.dtype == whole.dtype and lies_within(window_of(x), window_of(whole)) for x in parts
    )


def _cut_from_one(gm: GraphModule) -> GraphModule:
    """The copy has only the tensors that its graph uses."""
    if not (wholes := dict(_wholes(gm))):
        return gm
    graph = copy.deepcopy(gm.graph)
    graph.owning_module = gm
    for node in (n for n in graph.find_nodes(op="get_attr") if n.target in wholes):
        part, whole = attrgetter(node.target, wholes[node.target])(gm)
        record.note("alias.tied_state", node.target, f"is cut from {wholes[node.target]}", at=node)
        with graph.inserting_before(node):
            view = graph.get_attr(wholes[node.target])
            if not same_place(part, whole):
                place = [*part.shape], [*part.stride()], part.storage_offset()
                view = graph.call_function(torch.ops.aten.as_strided.default, (view, *place))
        node.replace_all_uses_with(view)
        graph.erase_node(node)
    tied = GraphModule(gm, graph)
    tied.meta.update(gm.meta)
    return tied


def _compile(original: Function, model_: GraphModule, *args: Any, **kwargs: Any) -> Any:
    return original(_cut_from_one(model_), *args, **kwargs)


def install(edit: Edit) -> None:
    edit.wrap(compile_fx, "compile_fx_aot", _compile)


SYMPTOM = "wrong numbers"


class _Cache(torch.nn.Module):
    pool: Tensor

    def __init__(self, device: str) -> None:
        super().__init__()
        self.register_buffer("pool", rand(device, 2, 4))
        self.keys = self.pool[1]

    def forward(self, x: Tensor) -> Tensor:
        self.pool.copy_(x)
        return self.keys * 2


def demo(device: str) -> Demo:
    return Demo(_Cache(device), [(rand(device, 4) + 1,)], export=True)
