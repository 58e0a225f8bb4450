"""A write to a reshape or a `contiguous()` is lost at the sizes at which that is a view in eager.

With a data-dependent size the trace always takes the copy, but eager returns a view for one row, or
for a slice that turns out to be whole. Here an update of either tensor is made in the other too, if
that is used again and the sizes at run time say that they are one. If both leave the graph, or
one is updated under `grad`, ATen makes the call, between compiled parts.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import CreationMeta, _get_creation_meta
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd.grad_mode import _unsafe_preserve_version_counter
from torch.fx import Interpreter, Node
from torch.utils._pytree import tree_leaves

from ...base import record
from ...base.edit import Edit
from ...base.examples import has_unbacked
from ...base.layouts import dense, is_strided, may_overlap, order_of
from .._analysis.names import name_of
from .._analysis.traits import Trait, named_has
from .._hooks.dynamo import CAPTURED, Captured, is_written, values_of
from .._hooks.interpreter import AROUND, Run
from .._infra.demo import Demo, masks, rand
from ._parts import keep_outside, update_in_order
from ._sharing import storage_of
from ._transforms import is_transformed
from ._viewable import Answer, has_strides, is_viewable

_NAME = "alias.maybe_view"
_LINKS = "strideguard_links"


def _updates(x: Any) -> int:
    return torch._functionalize_mutation_counter(x.elem)


def _shares(a: Any, b: Any) -> bool:
    return torch._C._is_alias_of(a.elem, b.elem)  # type: ignore[attr-defined]


def _can_be_written(x: Tensor) -> bool:
    """Where it cannot, eager would raise for the view."""
    base = x if x._base is None else x._base
    creation = _get_creation_meta(x) if x._base is not None else None
    is_plain = creation in (None, CreationMeta.DEFAULT)
    is_tracked = x.requires_grad and torch.is_grad_enabled()
    return not may_overlap(x) and not (is_tracked and (base.is_leaf or not is_plain))


def _renew_histories(tensors: list[Tensor]) -> None:
    """A view takes over its base's when it is asked for its own at another version than last."""
    for x in tensors:
        if x._base is not None and _can_be_written(x):
            _ = x.grad_fn


@dataclass(eq=False)
class _Link:
    """A copy that is a view in eager, if `is_view()`."""

    node: Node
    ends: tuple[Tensor, Tensor]
    is_view: Callable[[], Answer]
    seen: list[int]  # how often each end had been updated
    stale: int | None = None  # the end that lacks an update of the other's
    grad_mode: bool = False  # of that update

    def look(self) -> None:
        for end, count in enumerate(map(_updates, self.ends)):
            if count != self.seen[end]:
                self.seen[end], self.stale, self.grad_mode = count, 1 - end, torch.is_grad_enabled()

    def carry_over(self, end: int, live: list[Tensor]) -> None:
        target, other, self.stale = self.ends[end], self.ends[1 - end], None
        with torch.set_grad_enabled(self.grad_mode):
            if not _can_be_written(target) or (is_view := self.is_view()) is False:
                return
            new = other.reshape(target.shape)
            # At other sizes it stays as it is, so backward may go on using it.
            with _unsafe_preserve_version_counter(() if target.is_inference() else (target,)):
                target.copy_(new if is_view is True else torch.where(is_view, new, target))
                _renew_histories(live)
            _renew_histories(live)
        self.seen[end] = _updates(target)
        record.note(_NAME, self.node, "shares updates at the sizes where it is a view")


def _bring_up_to_date(
    links: list[_Link], used: list[Any], live: Any, but: _Link | None = None
) -> None:
    for link in links:
        for end, tensor in enumerate(link.ends) if link is not but else ():
            if any(_shares(tensor, each) for each in used):
                _bring_up_to_date(links, [link.ends[1 - end]], live, but=link)
                link.look()
                if link.stale == end:
                    link.carry_over(end, _functional([live, [each.ends for each in links]]))


def _functional(values: Any) -> list[Any]:
    return [x for x in tree_leaves(values) if isinstance(x, FunctionalTensor) and is_strided(x)]


def _is_view(node: Node, source: Tensor, copy: Tensor) -> Answer:
    if name_of(node) == "contiguous":
        return has_strides(source, dense(copy.shape, order_of(copy)))
    return is_viewable(source, copy.shape)


def _follow(interpreter: Interpreter, node: Node, run: Run) -> Any:
    links: list[_Link] = vars(interpreter).setdefault(_LINKS, [])
    inputs = vars(interpreter).setdefault(f"{_LINKS}_inputs", [])
    given = [interpreter.env[each] for each in node.all_input_nodes]
    if links:
        used = _functional([given, inputs if node.op == "output" else []])
        _bring_up_to_date(links, used, [*interpreter.env.values()])
    result = run()
    for link in links:
        link.look()
    if node.op == "placeholder":
        inputs.append(result)
    elif node.op.startswith("call") and named_has(name_of(node), Trait.MAYBE_VIEW):
        ends = _functional([given[:1], result])
        if len(ends) == 2 and has_unbacked(ends[0]) and not _shares(*ends):
            is_view = partial(_is_view, node, *ends)
            links.append(_Link(node, (ends[0], ends[1]), is_view, [*map(_updates, ends)]))
    return result


def _leave_to_aten(graph: Captured) -> None:
    calls = graph.gm.graph
    ends = (*calls.output_node().all_input_nodes, *calls.find_nodes(op="placeholder"))
    outside = {storage_of(fake) for node in ends for fake in values_of(node)}
    for node in calls.nodes:
        if not (node.op.startswith("call") and named_has(name_of(node), Trait.MAYBE_VIEW)):
            continue
        pair = [fake for each in (*node.all_input_nodes[:1], node) for fake in values_of(each)]
        storages = set(map(storage_of, pair))
        is_lost = storages <= outside or (is_transformed(node) and any(map(is_written, pair)))
        if len(storages) == 2 and is_lost and has_unbacked(pair[0]):
            with pair[0].fake_mode:  # type: ignore[attr-defined]
                if _is_view(node, *pair) is False:
                    continue
            keep_outside(node, _NAME, "is made between compiled parts, since it may be a view")
            update_in_order(graph.gm, pair, _NAME, "its tensor may be a view of another")


def install(edit: Edit) -> None:
    edit.register(CAPTURED, _leave_to_aten)
    edit.need(torch, "_functionalize_mutation_counter")
    edit.register(AROUND, _follow)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor, keep: Tensor) -> Tensor:
        kept = x[keep]
        kept[:, :2].reshape(-1).mul_(0)
        return kept

    return Demo(fn, [(rand(device, 6, 4), keep) for keep in masks(device, 6, 3, 1)])
