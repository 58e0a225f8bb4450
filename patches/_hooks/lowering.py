"""One analysis before each graph is lowered, a subgraph too, and one wrapper that carries it out.

Rules say which layouts they require. Pinning the producer costs no copy while its layout is still
open, and every view of it, and every write through one, then falls where it does in eager.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor import config, ir
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch.fx import Node

from ...base import record
from ...base.edit import Edit, Function, Rules
from ...base.examples import has_unbacked
from ...base.layouts import is_strided, lies_in, same_layout
from .._analysis import traced
from .._analysis.traced import EAGER
from .._analysis.traits import Trait, has
from .._lowering.force import expr, force, has_strides, is_in_memory, learn_names, need_forcing


class Requirement(NamedTuple):
    node: Node
    like: Tensor  # has the strides
    reason: str  # goes on from "because"
    observer: Node  # what can tell
    one_use: bool = False  # only the observer's own use of the node needs it
    exact: bool = True  # or else padding is allowed
    routine: bool = False  # torch arrives at these strides too, unless it pads


@dataclass
class _Plan:
    """Each requirement comes after the name of its patch."""

    pins: dict[Node, tuple[str, Requirement]] = field(default_factory=dict)
    copies: dict[Node, dict[Node, tuple[str, Requirement]]] = field(default_factory=dict)  # by user
    held: dict[Node, Any] = field(default_factory=dict)


def of_use(
    node: Node, user: Node, reason: str, layout: Callable[[Node], Any] = traced.value
) -> Iterator[Requirement]:
    """That `user` finds `node` in its layout. If it is a view, its base is pinned too."""
    yield Requirement(node, layout(node), reason, user, one_use=True)
    if (base := EAGER.base(node)) is not node:
        yield Requirement(base, layout(base), reason, user)


def _analyse(graph: GraphLowering) -> _Plan:
    """Exact wins over padding allowed, and then the earlier rule. A use that loses gets a copy."""
    found = [(patch, each) for patch, rule in REQUIRE for each in rule(graph)]
    plan = _Plan()
    for patch, each in sorted(found, key=lambda entry: not entry[1].exact):
        if not is_strided(each.like):
            continue
        _, winner = plan.pins.setdefault(each.node, (patch, each))
        if not same_layout(winner.like, each.like):
            if each.one_use:
                plan.copies.setdefault(each.observer, {}).setdefault(each.node, (patch, each))
        elif winner.routine and not each.routine and each.exact == winner.exact:
            plan.pins[each.node] = patch, each
    return plan


def held(node: Node) -> Any:
    """A pinned node's lowered value, which the interpreter forgets after its last direct user."""
    return V.graph.strideguard.held.get(node)


def _run(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    self.strideguard = _analyse(self)
    return original(self, *args, **kwargs)


def _would_pad(like: Tensor) -> bool:
    if not config.comprehensive_padding or (like.is_cpu and config.disable_padding_cpu):
        return False
    sizes, strides = [*map(expr, like.shape)], [*map(expr, like.stride())]
    with record.muted():
        return list(ir.Layout._pad_strides(strides, sizes, like.dtype)) != strides


def _forced(graph: GraphLowering, value: Any, wanted: Requirement) -> Any:
    if not isinstance(value, ir.TensorBox) or len(value.get_size()) != wanted.like.dim():
        return value
    forced = force(value, wanted.like.stride(), allow_padding=not wanted.exact)
    if forced is not value:
        graph.register_users_of(forced)
    return forced


def _tell(patch: str, wanted: Requirement, copies: bool) -> None:
    returned = wanted.observer.op == "output"
    what = f"keeps eager's strides because {wanted.reason}"
    record.note(patch, wanted.node if returned else wanted.observer, what, copies)


def _lower(original: Function, graph: GraphLowering, node: Node) -> Any:
    result = original(graph, node)
    if is_strided(now := node.meta.get("val")) and has_unbacked(now):
        learn_names(result, now)
        learn_names(result, traced.value(node))
    return result


def _lower_pinned(original: Function, graph: GraphLowering, node: Node) -> Any:
    patch, wanted = graph.strideguard.pins[node]
    preferred = node in graph.nodes_prefer_channels_last
    graph.nodes_prefer_channels_last.discard(node)
    if wanted.exact:
        node.meta["dislike_padding"] = True
    if node in graph.user_visible_output_strides:
        graph.user_visible_output_strides[node] = ()  # nothing is left for torch to require
    result = _lower(original, graph, node)
    if not isinstance(result, ir.TensorBox):
        return result
    settled, stored = has_strides(result, wanted.like.stride()), is_in_memory(result)
    buffers = len(graph.buffers)
    pinned = graph.strideguard.held[node] = _forced(graph, result, wanted)
    copies = stored and len(graph.buffers) > buffers
    anyway = wanted.routine or (
        (settled or _follows_its_inputs(node, wanted.like)) and not preferred
    )
    if copies or not anyway or (node.op != "placeholder" and _would_pad(wanted.like)):
        _tell(patch, wanted, copies)
    return pinned


def _follows_its_inputs(node: Node, like: Tensor) -> bool:
    """Whether it is contiguous, and computed elementwise from inputs that are."""
    seen, queue = {node}, [node]
    for each in queue:
        value = like if each is node else traced.value(each)
        elementwise = torch.Tag.pointwise in getattr(each.target, "tags", ())
        if is_strided(value) and not (
            (elementwise or each.op == "placeholder") and lies_in(value, range(value.dim()))
        ):
            return False
        queue += [n for n in each.all_input_nodes if n not in seen]
        seen.update(each.all_input_nodes)
    return True


def _pinned_buffers(plan: _Plan, node: Node) -> dict[Node, Any]:
    """Of what it may update. A write to all of a tensor puts a new buffer in place of the old."""
    given = node.all_input_nodes if has(node.target, Trait.WRITES) else ()
    boxes = {each: plan.held[each].data for each in given if each in plan.held}
    return {each: box.data for each, box in boxes.items() if isinstance(box, ir.StorageBox)}


def _pin_new_buffers(graph: GraphLowering, old: dict[Node, Any]) -> None:
    for node, buffer in old.items():
        value, (_, wanted) = graph.strideguard.held[node], graph.strideguard.pins[node]
        if value.data.data is not buffer:
            forced = _forced(graph, value, wanted).data
            if isinstance(forced, ir.StorageBox):
                value.data.data = forced.data


def _run_node(original: Function, self: Any, n: Node) -> Any:
    plan = self.strideguard
    copies = plan.copies.get(n, {})
    own = {node: self.env[node] for node in copies}
    for node, (patch, wanted) in copies.items():
        self.env[node] = _forced(self, own[node], wanted)
        _tell(patch, wanted, copies=True)
    try:
        buffers = _pinned_buffers(plan, n)
        result = (_lower_pinned if n in plan.pins else _lower)(original, self, n)
        _pin_new_buffers(self, buffers)
        return result
    finally:
        self.env.update(own)


def _hook(edit: Edit) -> None:
    need_forcing(edit)
    edit.need(GraphLowering, "register_users_of", "find_nodes_prefer_channels_last")
    edit.need(GraphLowering, "nodes_prefer_channels_last", "user_visible_output_strides")
    edit.need(GraphLowering, "buffers", "env", "module", "current_node")
    edit.wrap(GraphLowering, "run", _run)
    edit.wrap(GraphLowering, "run_node", _run_node)


REQUIRE = Rules[Callable[[GraphLowering], Iterable[Requirement]]](_hook)


def calls_of(graph: GraphLowering, *ops: Any) -> list[Node]:
    nodes = graph.module.graph
    return [node for op in ops for node in nodes.find_nodes(op="call_function", target=op)]
