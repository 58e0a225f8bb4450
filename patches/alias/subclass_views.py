"""A DTensor and a view of it cannot both be returned: "as_strided not supported with DTensor".

AOTAutograd returns their base, and cuts the views from it again by their strides, which mean
nothing to a subclass that wraps other tensors. Here they are cut after the compiled graph, by the
ops that made them.

https://github.com/pytorch/pytorch/issues/184002
"""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from ...base.edit import Edit
from ...base.layouts import is_strided
from .._analysis.names import is_in_place
from .._hooks.dynamo import CAPTURED, Captured
from .._infra.demo import Demo, rand
from ._parts import keep_outside


def _base(node: Node) -> Any:
    """Of a tensor subclass that autograd tracks."""
    value = node.meta.get("example_value")
    if not (is_traceable_wrapper_subclass(value) and is_strided(value) and value.requires_grad):
        return None
    return value if value._base is None else value._base


def _made_again(node: Node, output: Node) -> Node:
    """The same view, by calls at the end of the graph."""
    base = _base(node)
    if base is None or node.meta["example_value"] is base or node.op == "placeholder":
        return node
    if is_in_place(node):
        return _made_again(node.all_input_nodes[0], output)
    sources = {n: _made_again(n, output) for n in node.all_input_nodes if _base(n) is base}
    if not sources:  # a piece of a split, or a view that an op has made of its own result
        return node
    with node.graph.inserting_before(output):
        again = node.graph.node_copy(node, lambda each: sources.get(each, each))
    keep_outside(again, "alias.subclass_views", "is cut from its base after the compiled graph")
    return again


def _cut_afterwards(graph: Captured) -> None:
    output = graph.gm.graph.output_node()
    bases = {node: _base(node) for node in output.all_input_nodes}
    counts = collections.Counter(id(base) for base in bases.values() if base is not None)
    for node, base in bases.items():
        if counts[id(base)] > 1 and (again := _made_again(node, output)) is not node:
            output.replace_input_with(node, again)
            graph.gm.recompile()


def install(edit: Edit) -> None:
    edit.register(CAPTURED, _cut_afterwards)


SYMPTOM = "crash: as_strided not supported with"


class _Wrapped(Tensor):
    """Refuses as_strided as a DTensor does, and needs no process group."""

    held: Tensor

    def __new__(cls, inner: Tensor) -> Any:
        layout = inner.shape, inner.stride(), inner.storage_offset()
        self = Tensor._make_wrapper_subclass(cls, *layout, dtype=inner.dtype, device=inner.device)
        self.held = inner
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return "_Wrapped"  # torch 2.11 prints it while it traces

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], *_: Any) -> Tensor:
        return _Wrapped(parts["held"])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.as_strided.default:
            raise RuntimeError("as_strided not supported with this subclass")
        inner, named = tree_map_only(cls, lambda x: x.held, (args, kwargs or {}))
        result = tree_map_only(Tensor, cls, func(*inner, **named))
        return return_and_correct_aliasing(func, args, kwargs or {}, result)


def demo(device: str) -> Demo:
    wrap = torch.compiler.disable(lambda x: _Wrapped(x).requires_grad_())

    def fn(x: Tensor) -> tuple[Tensor, Tensor]:
        whole = wrap(x) * 2
        return whole, whole[:, :1]

    return Demo(fn, [(rand(device, 3, 4),)], then=lambda *results: [x.held for x in results])
