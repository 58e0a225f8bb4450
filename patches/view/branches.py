"""`torch.cond` refuses branches whose results lie differently, or have a symbolic size.

It wants one layout for the result: "The sorted order of strides of the two branches' output doesn't
match". Here it gets one, contiguous if either branch's is, and a branch with another ends in a
copy. Up to torch 2.13 it also takes dense results for slices, as it does not see `Max(1, n)`
as `n`.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Node, map_arg
from torch.utils._pytree import tree_leaves

from ...base import record
from ...base.compat import branching_ops
from ...base.edit import Edit, Function
from ...base.examples import example
from ...base.formats import in_words
from ...base.layouts import is_dense, is_strided, lies_in, order_of
from .. import torch_version
from .._analysis.subgraphs import bodies_of
from .._hooks.tracing import TRACED
from .._infra.demo import Demo, rand
from .._restride.copies import node_in_order
from . import _several_layouts as several

_NAME = "view.branches"


class _Thread(threading.local):
    operands: Sequence[Any] = ()  # of the cond whose results are being merged


_thread = _Thread()


def _share_their_sizes(a: Tensor, b: Tensor) -> bool:
    """Symbolic ones from outside the branches, which torch before 2.14 cannot merge strides for."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    if torch_version() >= (2, 14) or not a._has_symbolic_sizes_strides:
        return False
    first, second = ([t.dtype, t.device, *map(str, t.shape)] for t in (a, b))
    outer = free_unbacked_symbols(list(_thread.operands))
    return first == second and free_unbacked_symbols(a) <= outer


def _merge(original: Function, a: Any, b: Any, mode: FakeTensorMode) -> Any:
    if not (is_strided(a) and is_strided(b) and a.dim() == b.dim()):
        return original(a, b, mode)
    shared = _share_their_sizes(a, b)
    if shared and is_dense(a) and is_dense(b) and order_of(a) == order_of(b):
        if "Max" in str(a.stride()):
            record.note_traced(_NAME, "cond", "takes results with a symbolic size as dense")
        return a.new_empty_strided(a.shape, a.stride())
    fresh = mode.shape_env.pending_fresh_unbacked_symbols if mode.shape_env else []
    count = len(fresh)
    try:
        return original(a, b, mode)
    except (RuntimeError, AssertionError, KeyError):
        del fresh[count:]
    plain = list(range(a.dim()))
    order = plain if lies_in(a, plain) or lies_in(b, plain) else order_of(a)
    with mode:  # with no strides to compare, torch merges their sizes, or names what else differs
        flat = [t.new_empty_strided(t.shape, [0] * t.dim()) for t in (a, b)]
        sizes = a.shape if shared else original(*flat, mode).shape
        what = f"takes branches whose results lie differently, and is {in_words(order)}"
        record.note_traced(_NAME, "cond", what)
        if not (lies_in(a, order) and lies_in(b, order)):
            several.mark()
        return torch.empty_permuted(sizes, order, dtype=a.dtype, device=a.device)


def _fake(
    original: Function, mode: Any, pred: Tensor, true_fn: Any, false_fn: Any, operands: Any
) -> Any:
    before, _thread.operands = _thread.operands, operands
    try:
        return original(mode, pred, true_fn, false_fn, operands)
    finally:
        _thread.operands = before


def _fits(result: Tensor, merged: Tensor) -> bool:
    """Their sizes may differ. torch has merged broadcast ones only if both are so."""
    if 0 in example(merged.stride()) and 0 not in example(merged.shape):
        return True
    return lies_in(result, order_of(merged)) and example([result.storage_offset()]) == [0]


def _end_in_copies(branch: GraphModule, node: Node) -> bool:
    output, changed = branch.graph.output_node(), False
    merged = iter(tree_leaves(node.meta.get("val")))
    returned = iter(tree_leaves(output.args))

    def conform(result: Node) -> Node:
        nonlocal changed
        wanted = next(m for r, m in zip(returned, merged, strict=False) if r is result)
        value = result.meta.get("val")
        if not (is_strided(value) and is_strided(wanted)) or _fits(value, wanted):
            return result

        changed = True
        record.note(_NAME, node, f"ends a branch {in_words(order_of(wanted))}", True, at=result)
        return node_in_order(result, order_of(wanted), output)

    if "val" in node.meta:
        output.args = map_arg(output.args, conform)
    return changed


def _conform_branches(gm: GraphModule) -> bool:
    for op in branching_ops():
        for node in gm.graph.find_nodes(op="call_function", target=op):
            for branch in bodies_of(node):
                if _end_in_copies(branch, node):
                    branch.recompile()
                    several.mark(node)
    return several.refuse_in_export(gm)


def install(edit: Edit) -> None:
    cond = import_module("torch._higher_order_ops.cond")  # also the name of a function there
    edit.wrap(cond, "_merge_output", _merge)
    edit.wrap(torch.ops.higher_order.cond.python_key_table, FakeTensorMode, _fake)
    edit.register(TRACED, _conform_branches)


SYMPTOM = "crash: make the two branches have the same contiguousness"


def demo(device: str) -> Demo:
    def fn(x: Tensor, flag: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():  # torch.cond would trace, and refuse, in eager too
            return (x.sin() if flag else x.cos()).sum(0)
        return torch.cond(flag, lambda y: y.sin(), lambda y: y.contiguous().cos(), (x,)).sum(0)

    x = rand(device, 6, 4).t()
    return Demo(fn, [(x, torch.tensor(flag, device=device)) for flag in (True, False)])
