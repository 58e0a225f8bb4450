"""Gives the result of a fake op the strides that its rule says."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from ..shared.edit import Function
from ..shared.strides import agree, dense, example, is_strided, lies_in
from .layouts import ByArguments, elementwise_strides
from .table import ANY_DEVICE, CPU_ONLY

Relay = Callable[[Tensor, Sequence[int]], Tensor]
RULES = {f"aten::{name}": rule for name, rule in {**ANY_DEVICE, **CPU_ONLY}.items()}


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def has_order(value: Any) -> bool:
    return is_strided(value) and value.dim() > 1


def by_rule(op: Any, args: Any, kwargs: Any, results: Any, relay: Relay) -> Any:
    rule, inputs = RULES[op._name], tensors_in((args, kwargs))
    on_cpu = all(tensor.device.type == "cpu" for tensor in inputs)
    if not all(map(is_strided, inputs)) or not (on_cpu or op._name[6:] in ANY_DEVICE):
        return results

    def mend(result: Any) -> Any:
        if not has_order(result):
            return result
        order = (
            rule.order(*args, **kwargs) if isinstance(rule, ByArguments) else rule(inputs, result)
        )
        return result if order is None or lies_in(result, order) else relay(result, order)

    return tree_map(mend, results)


def _with_eagers_unit_strides(mode: Any, op: Any, args: Any, result: Any) -> Any:
    """Strides of dimensions of size 1 move no element, but later ops pick their format by them."""
    if not (
        has_order(result) and result.dim() > 2 and torch.Tag.pointwise in getattr(op, "tags", ())
    ):
        return result
    sizes, inputs = example(result.shape), tensors_in(args)
    if 1 not in sizes or 0 in sizes or op._schema.is_mutable or op is torch.ops.aten.clone.default:
        return result
    if (
        op.namespace != "aten"
        or not inputs
        or not all(is_strided(t) and t.dim() <= len(sizes) for t in inputs)
    ):
        return result
    slots = zip(op._schema.arguments, args, strict=False)
    with_scalar = any(slot.name == "other" and not isinstance(arg, Tensor) for slot, arg in slots)
    strides = elementwise_strides(inputs, result, with_scalar)
    ours, theirs = example(strides), example(result.stride())
    if ours == theirs or not agree(sizes, ours, theirs):
        return result
    with mode:
        return result.new_empty_strided(result.shape, strides)


def dispatch(original: Function, self: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    results = original(self, func, types, args, kwargs)
    if getattr(func, "_name", None) not in RULES:
        return _with_eagers_unit_strides(self, func, args, results)

    def relay(result: Tensor, order: Sequence[int]) -> Tensor:
        with self:
            return result.new_empty_strided(result.shape, dense(result.shape, order))

    return _with_eagers_unit_strides(self, func, args, by_rule(func, args, kwargs, results, relay))
