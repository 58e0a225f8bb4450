"""A write to a reshape or a `contiguous()` is lost at the sizes at which that is a view in eager.

With a data-dependent size the trace always takes the copy, but eager returns a view for one row, or
for a slice that turns out to be whole. Here an update of either tensor is made in the other too, if
that is used again and the sizes at run time say that they are one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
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
from .._hooks.interpreter import AROUND, Run
from .._infra.demo import Demo, masks, rand
from ._viewable import Answer, has_strides, is_viewable

_LINKS = "strideguard_links"


def _updates(x: Any) -> int:
    return torch._functionalize_mutation_counter(x.elem)  # type: ignore[attr-defined]


def _shares(a: Any, b: Any) -> bool:
    return torch._C._is_alias_of(a.elem, b.elem)  # type: ignore[attr-defined]


def _can_be_written(x: Tensor) -> bool:
    """Where it cannot, eager would raise for the view."""
    base = x if x._base is None else x._base
    creation = torch._C._autograd._get_creation_meta(x) if x._base is not None else None
    is_plain = creation in (None, torch._C._autograd.CreationMeta.DEFAULT)
    is_tracked = x.requires_grad and torch.is_grad_enabled()
    return not may_overlap(x) and not (is_tracked and (base.is_leaf or not is_plain))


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

    def carry_over(self, end: int) -> None:
        target, other, self.stale = self.ends[end], self.ends[1 - end], None
        with torch.set_grad_enabled(self.grad_mode):
            if not _can_be_written(target) or (is_view := self.is_view()) is False:
                return
            new = other.reshape(target.shape)
            # At other sizes it stays as it is, so backward may go on using it.
            with _unsafe_preserve_version_counter(() if target.is_inference() else (target,)):
                target.copy_(new if is_view is True else torch.where(is_view, new, target))
        self.seen[end] = _updates(target)
        record.note("alias.maybe_view", self.node, "shares updates at the sizes where it is a view")


def _bring_up_to_date(links: list[_Link], used: list[Any], but: _Link | None = None) -> None:
    for link in links:
        for end, tensor in enumerate(link.ends) if link is not but else ():
            if any(_shares(tensor, each) for each in used):
                _bring_up_to_date(links, [link.ends[1 - end]], but=link)
                link.look()
                if link.stale == end:
                    link.carry_over(end)


def _functional(values: Any) -> list[Any]:
    return [x for x in tree_leaves(values) if isinstance(x, FunctionalTensor) and is_strided(x)]


def _link(node: Node, source: Tensor, copy: Tensor) -> _Link:
    if name_of(node) == "contiguous":
        is_view = partial(has_strides, source, dense(copy.shape, order_of(copy)))
    else:
        is_view = partial(is_viewable, source, copy.shape)
    return _Link(node, (source, copy), is_view, [_updates(source), _updates(copy)])


def _follow(interpreter: Interpreter, node: Node, run: Run) -> Any:
    links: list[_Link] = vars(interpreter).setdefault(_LINKS, [])
    inputs = vars(interpreter).setdefault(f"{_LINKS}_inputs", [])
    given = [interpreter.env[each] for each in node.all_input_nodes]
    if links:
        _bring_up_to_date(links, _functional([given, inputs if node.op == "output" else []]))
    result = run()
    for link in links:
        link.look()
    if node.op == "placeholder":
        inputs.append(result)
    elif node.op.startswith("call") and named_has(name_of(node), Trait.MAYBE_VIEW):
        ends = _functional([given[:1], result])
        if len(ends) == 2 and has_unbacked(ends[0]) and not _shares(*ends):
            links.append(_link(node, *ends))
    return result


def install(edit: Edit) -> None:
    edit.need(torch, "_functionalize_mutation_counter")
    edit.register(AROUND, _follow)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor, keep: Tensor) -> Tensor:
        kept = x[keep]
        kept[:, :2].reshape(-1).mul_(0)
        return kept

    return Demo(fn, [(rand(device, 6, 4), keep) for keep in masks(device, 6, 3, 1)])
