"""A result shares memory with an input or another result, though in eager it is a new tensor.

Inductor drops a `clone` or an `x * 1`, joins the pieces of a split, or updates a tensor in place,
and an in-place op of the caller's then changes both. Here results are compared before and after
its passes, and one that has come to share memory gets a copy.

https://github.com/pytorch/pytorch/issues/195451
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Graph, Node, map_arg

from ...base import record
from ...base.edit import Edit
from ...base.layouts import is_strided, same_layout
from .._analysis.aliases import NOW
from .._analysis.stride_uses import argument, fake_of, set_value
from .._hooks.passes import JOINT, POST_GRAD, Repair
from .._infra.demo import Demo, rand
from ._graphs import after, copy_of, input_writes, is_backward, is_input, is_tensor


def _results(graph: Graph) -> list[Node]:
    found: list[Node] = []
    map_arg(graph.output_node().args, found.append)
    return found


def _owner_in_eager(node: Node) -> Node:
    """An op that makes a new tensor may have been decomposed into nothing but views."""
    *views, home = NOW.chain(node)
    for view in views:
        op = view.meta.get("original_aten")
        if not is_input(home) and op is home.meta.get("original_aten"):
            continue  # it has computed the values too
        is_fresh = isinstance(op, OpOverload) and not any(r.alias_info for r in op._schema.returns)
        if is_fresh and "unsafe" not in str(op) and not is_backward(view):
            return view
    return home


def _homes(
    graph: Graph, with_writes: bool, home_of: Callable[[Node], Node] = NOW.base
) -> list[Node]:
    """For each result, the owner of its memory. An input's new value can count as that input."""
    writes = input_writes(graph) if with_writes else []
    sources = ((NOW.base(argument(write, 1)), argument(write, 0)) for write in writes)
    inputs = {source: target for source, target in sources if not is_input(source)}
    return [inputs.get(home, home) for home in map(home_of, _results(graph))]


def _needed_by_backward(graph: Graph) -> set[Node]:
    read = {source for n in graph.nodes if is_backward(n) for source in n.all_input_nodes}
    return {home for home in map(NOW.base, read) if not is_backward(home)}


def _parted(results: list[Node], like: Any, early: bool) -> list[Node]:
    """The same views, of a copy of what stands in for their owner, whose value was `like`."""
    chains = [NOW.chain(node) for node in results]
    common = [node for node in chains[0] if is_tensor(node) and all(node in c for c in chains)]
    alike = (n for n in common if is_strided(like) and same_layout(n.meta["val"], like))
    cut = next(alike, common[0])
    graph, mode = cut.graph, cut.meta["val"].fake_mode
    new = {cut: copy_of(cut, after(cut) if early else graph.output_node())}
    for view in (view for c in chains for view in reversed(c[: c.index(cut)])):
        if view not in new:
            with graph.inserting_before(after(view) if early else graph.output_node()):
                new[view] = graph.node_copy(view, lambda n: new.get(n, n))
            args, kwargs = map_arg((new[view].args, new[view].kwargs), lambda n: n.meta["val"])
            set_value(new[view], fake_of(mode, view.target, *args, **kwargs))
    return [new[node] for node in results]


def _keep_apart(graph: Graph, joint: bool) -> Repair:
    before = _homes(graph, with_writes=True, home_of=_owner_in_eager if joint else NOW.base)
    values = {home: home.meta.get("val") for home in before}
    saved = _needed_by_backward(graph) if joint else set()

    def repair() -> bool:
        results, now = _results(graph), _homes(graph, with_writes=joint)
        sharers: dict[Node, dict[Node, list[int]]] = collections.defaultdict(dict)
        for n, (old, new) in enumerate(zip(before, now, strict=False)):
            if is_tensor(results[n]):
                sharers[new].setdefault(old, []).append(n)
        changed = False
        for home, groups in sharers.items() if len(before) == len(now) else ():
            is_taken = is_input(home) or home in groups or home in saved
            keeper = home if is_taken else next(iter(groups))
            for old, places in groups.items():
                takes_over = is_backward(old) and len(groups) == 1 and not is_input(home)
                if old is keeper or is_input(old) or takes_over:  # a gradient, from what was saved
                    continue
                # A copy of an input's new value is dropped again, unless that is made in place.
                if NOW.base(results[places[0]]) is home:
                    what = "is returned in memory of its own, as in eager"
                    record.note("alias.results", old, what, copies=True)
                parted = _parted([results[n] for n in places], values[old], early=joint)
                for n, node in zip(places, parted, strict=True):
                    results[n], changed = node, True
        if changed:
            each, output = iter(results), graph.output_node()
            output.args = map_arg(output.args, lambda _: next(each))
        return changed

    return repair


def install(edit: Edit) -> None:
    edit.register(JOINT, lambda graph: _keep_apart(graph, joint=True))
    edit.register(POST_GRAD, lambda graph: _keep_apart(graph, joint=False))


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(state: Tensor, head: Tensor) -> Tensor:
        new = torch.slice_scatter(state, head, 0, 0, 2)
        state.copy_(new)
        return new

    return Demo(fn, [(rand(device, 5), rand(device, 2))])
