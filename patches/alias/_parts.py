"""Compiles a graph in parts, between which updates are made in the caller's own memory.

A functional graph puts off its writes to its end, and makes them only to its inputs' elements. That
cannot be right for inputs that overlap at any offset, or for a write that lands outside them.

    total = source.sum()         compiled
    target.add_(total)           by ATen's kernel, here and now
    return source * target       compiled

The parts only read the memory in question, so it does not matter to them who else lives there.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import to_fake_tensor
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import is_fake
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts
from torch.fx.passes.split_module import split_module
from torch.utils._pytree import tree_leaves, tree_map_only

from ...base import record
from ...base.edit import Edit, Function
from ...base.layouts import is_slice, stored
from .._hooks.dynamo import calls_in, scatters_under, storages_under, values_of, written_by
from ._backward import saved_by, steps_behind
from ._inference_blocks import as_grad_modes
from ._part_copies import Copier, copied, copiers_for
from ._sharing import storages_of
from ._transforms import stretches

_ROLE, _SHARED, _WHY = "strideguard_role", "strideguard_in_shared_memory", "strideguard_why"
_VIEW, _UPDATE, _HELD = "view", "update", "held by a transform"


def _role(node: Node, memory: Collection[int]) -> str | None:
    if not storages_of(written_by(node)).isdisjoint(memory):
        return _UPDATE
    own = storages_under(node).intersection(memory)
    if not any(own & storages_under(each) for each in node.all_input_nodes):
        return None
    changes_its_shape = str(getattr(node.target, "__name__", node.target)).endswith("_")
    return _UPDATE if changes_its_shape else _VIEW


def _calls(gm: GraphModule) -> list[Node]:
    return [node for node in gm.graph.nodes if node.op.startswith("call")]


def _places(gm: GraphModule) -> dict[Node, int]:
    """An odd number for the nodes of each part, and an even one for what runs between them."""
    places, now = {}, 0
    for node in _calls(gm):
        places[node] = now = now + (now % 2 == (_ROLE in node.meta))
    return places


def _keep_transforms_whole(gm: GraphModule) -> None:
    """All of one runs between the parts, unless it only cuts views for its own use."""
    for stretch in stretches(_calls(gm)):
        inside = set(stretch)
        must_leave = any(
            node.meta[_ROLE] == _UPDATE or _WHY in node.meta or not inside.issuperset(node.users)
            for node in stretch
            if _ROLE in node.meta
        )
        for node in stretch:
            if must_leave and node.meta.get(_ROLE) != _UPDATE:
                node.meta[_ROLE] = _HELD
            elif not must_leave:
                node.meta.pop(_ROLE, None)


def _take_views_early(gm: GraphModule) -> None:
    """So that they end no part. They do not pass a call that may switch a mode, such as no_grad."""
    part: list[Node] = []
    for node in _calls(gm):
        if _ROLE not in node.meta:
            part.append(node)
        elif (
            node.meta[_ROLE] == _VIEW
            and part
            and all("example_value" in each.meta and node not in each.users for each in part)
        ):
            part[0].prepend(node)
        else:
            part = []


def _scatters_with_windows(gm: GraphModule) -> list[Node]:
    """A part would hand on their elements, without the memory that eager copies around those."""
    calls = [(name, node) for name, node in calls_in(gm) if node.graph is gm.graph]
    windows = (node for name, node in calls_in(gm) if name.startswith("as_strided"))
    return [node for node in scatters_under(calls, windows) if any(map(is_slice, values_of(node)))]


def update_in_order(gm: GraphModule, inputs: Sequence[Tensor], patch: str, why: str) -> None:
    """Have the graph compiled in parts, around each update of these fakes' storages."""
    given = {s for n in gm.graph.find_nodes(op="placeholder") for s in storages_under(n)}
    for node in _scatters_with_windows(gm):
        node.meta[_ROLE] = _VIEW
    memory: set[int] = set()
    more = storages_of(inputs)
    while more:
        memory |= more
        for node in _calls(gm):
            if role := _role(node, memory):
                node.meta[_ROLE] = role
        _keep_transforms_whole(gm)
        _take_views_early(gm)
        # What one part makes and another updates would be inputs that overlap all over again.
        places = _places(gm)
        born = {s: places[n] for n in reversed(places) for s in storages_under(n)}
        later = {s for n in places for s in storages_of(written_by(n)) if born.get(s) != places[n]}
        more = later - given - memory
    for node in gm.graph.nodes:
        if not storages_under(node).isdisjoint(memory):
            node.meta[_SHARED] = True
        if node.meta.get(_ROLE) == _UPDATE:
            keep_outside(node, patch, f"is made between compiled parts, because {why}")


def keep_outside(node: Node, patch: str, what: str) -> None:
    node.meta.setdefault(_ROLE, _VIEW)
    node.meta.setdefault(_WHY, (patch, what))


class _Part(torch.nn.Module):
    def __init__(self, compiled: Function, copiers: Mapping[int, Copier], bare: bool) -> None:
        super().__init__()
        self.compiled, self.copiers, self.bare = compiled, copiers, bare

    def forward(self, *args: Any) -> Any:
        results = self.compiled(*copied(args, self.copiers))
        return results[0] if self.bare else results


def _return_a_tuple(part: GraphModule) -> bool:
    """As backends want. Says whether it returned one bare value."""
    output = part.graph.output_node()
    if bare := not isinstance(output.args[0], (tuple, list)):
        output.args = (output.args,)
        part.recompile()
    return bare


class _Compiler(Interpreter):
    """Runs the split graph on fakes, and compiles each part for those that reach it."""

    def __init__(self, split: GraphModule, backend: Function, shared: Mapping[str, Copier]) -> None:
        super().__init__(split)
        self.backend, self.shared = backend, shared
        self.context = TracingContext.get()
        self.parts: dict[str, _Part] = {}

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        part = self.fetch_attr(target)
        if int(target.rpartition("_")[2]) % 2 and any(map(values_of, _calls(part))):
            self.parts[target] = self._compiled(copy.deepcopy(part), args)
        return self._run(part, args)

    def _run(self, part: GraphModule, args: Sequence[Any]) -> Any:
        mode = self.context.fake_mode
        mode.epoch += 1  # or a data-dependent size would be recalled, and not bound anew
        with mode, mode.shape_env.ignore_fresh_unbacked_symbols(), record.muted():
            return PropagateUnbackedSymInts(part).run(*args)

    def _not_saved_in_eager(
        self, part: GraphModule, args: Any, asked: dict[int, Copier]
    ) -> dict[int, Copier]:
        with self.context.fake_mode:
            stand_ins = copied(tree_map_only(Tensor, torch.ops.aten.alias, list(args)), asked)
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            results = stored(tree_leaves(self._run(part, stand_ins)))
        saved = storages_of(each.data for step in steps_behind(results) for each in saved_by(step))
        return {n: asked[n] for n in asked if saved.isdisjoint(storages_of([stand_ins[n]]))}

    def _compiled(self, part: GraphModule, args: Sequence[Any]) -> _Part:
        # Backward may be saved any argument, and a later update must reach that only as in eager.
        names = (node.name for node in part.graph.find_nodes(op="placeholder"))
        saves = any(getattr(each, "requires_grad", False) for each in args)
        copiers = {n: self.shared[name] for n, name in enumerate(names) if name in self.shared}
        copiers = self._not_saved_in_eager(part, args, copiers) if saves and copiers else {}
        with self.context.fake_mode:
            args = copied(args, copiers)
        bare = _return_a_tuple(part)
        context = copy.copy(self.context)  # backward is compiled later, with its forward's
        with tracing(context):
            compiled = self.backend(part, args)
        self.context.fw_metadata = context.fw_metadata
        return _Part(compiled, copiers, bare)


def in_parts(gm: GraphModule, inputs: Sequence[Any], backend: Function) -> Any:
    """What the backend makes of the graph, in parts if it is marked for that."""
    nodes = gm.graph.nodes if isinstance(gm, GraphModule) else ()
    outside = [node for node in nodes if _WHY in node.meta]
    if not outside:
        return backend(gm, inputs)
    for node in outside:
        record.note(node.meta[_WHY][0], node, node.meta[_WHY][1])
    _keep_transforms_whole(gm)
    as_grad_modes(gm)
    places, compiled = _places(gm), (node for _, node in calls_in(gm) if _ROLE not in node.meta)
    shared = copiers_for((node for node in nodes if _SHARED in node.meta), compiled)
    gm.recompile()
    split = split_module(gm, gm, places.__getitem__, keep_original_order=True)
    compiler = _Compiler(split, backend, shared)
    mode = compiler.context.fake_mode
    fakes = tree_map_only(Tensor, lambda x: x if is_fake(x) else to_fake_tensor(x, mode), inputs)
    with torch.set_grad_enabled(torch.is_grad_enabled()):
        compiler.run(*fakes)
    for name, part in compiler.parts.items():
        setattr(split, name, part)
    return split.forward


def _aot_autograd(
    original: Function, self: Any, gm: Any, example_inputs: Any, **kwargs: Any
) -> Any:
    return in_parts(gm, example_inputs, lambda *args: original(self, *args, **kwargs))


def install(edit: Edit) -> None:
    from torch._dynamo.backends.common import AotAutograd

    edit.wrap(AotAutograd, "__call__", _aot_autograd)
