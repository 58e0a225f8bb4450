"""After some built-in ops a valid `.view` fails to trace, and a custom op gets another layout.

The op's fake rule, or the decomposition that Inductor traces in its place, gives other strides
than its kernel. Here a fake follows the op's rule in `table`, and a decomposition follows the fake.

https://github.com/pytorch/pytorch/issues/145094
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import proxy_tensor
from torch.utils._pytree import tree_leaves, tree_map

from ..shared.composite import wrap_composite
from ..shared.demo import Demo, ops, rand
from ..shared.edit import Edit, Function
from ..shared.marks import reordered
from ..shared.strides import agree, dense, example, is_strided, lies_in, order_of
from .layouts import elementwise_strides, suggests_channels_last
from .table import ANY_DEVICE, CPU_ONLY

Relay = Callable[[Tensor, Sequence[int]], Tensor]
_RULES = {f"aten::{name}": rule for name, rule in {**ANY_DEVICE, **CPU_ONLY}.items()}
_UNREPEATABLE = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _has_order(value: Any) -> bool:
    return is_strided(value) and value.dim() > 1


def _plainly_contiguous(tensor: Tensor) -> bool:
    """Not channels-last as well, as a tensor with dimensions of size 1 can be."""
    return lies_in(tensor, range(tensor.dim())) and not suggests_channels_last(tensor)


def _by_rule(op: Any, args: Any, kwargs: Any, results: Any, relay: Relay) -> Any:
    rule, inputs = _RULES[op._name], _tensors((args, kwargs))
    on_cpu = all(tensor.device.type == "cpu" for tensor in inputs)
    if not all(map(is_strided, inputs)) or not (on_cpu or op._name[6:] in ANY_DEVICE):
        return results

    def mend(result: Any) -> Any:
        order = rule(inputs, result) if _has_order(result) else None
        return result if order is None or lies_in(result, order) else relay(result, order)

    return tree_map(mend, results)


def _with_eagers_unit_strides(mode: Any, op: Any, args: Any, result: Any) -> Any:
    """Strides of dimensions of size 1 move no element, but later ops pick their format by them."""
    if not (
        _has_order(result) and result.dim() > 2 and torch.Tag.pointwise in getattr(op, "tags", ())
    ):
        return result
    sizes, inputs = example(result.shape), _tensors(args)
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


def _fake(original: Function, self: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    results = original(self, func, types, args, kwargs)
    if getattr(func, "_name", None) not in _RULES:
        return _with_eagers_unit_strides(self, func, args, results)

    def relay(result: Tensor, order: Sequence[int]) -> Tensor:
        with self:
            return result.new_empty_strided(result.shape, dense(result.shape, order))

    return _with_eagers_unit_strides(self, func, args, _by_rule(func, args, kwargs, results, relay))


def _early_decomposition(op: Any, original: Function, *args: Any, **kwargs: Any) -> Any:
    """One that the Python dispatcher runs in place of the op, before any mode sees the op."""
    return _by_rule(op, args, kwargs, original(*args, **kwargs), reordered)


def _decomposition(original: Function, proxy_mode: Any, op: Any, args: Any, kwargs: Any) -> Any:
    results = original(proxy_mode, op, args, kwargs)
    if results is NotImplemented or not isinstance(op, torch._ops.OpOverload):
        return results
    if op._name in _RULES:
        with proxy_mode:
            return _by_rule(op, args, kwargs, results, reordered)
    tensors = _tensors((args, kwargs, results))
    if (
        proxy_mode.decomp_layers
        or any(argument.alias_info for argument in op._schema.arguments)
        or not all(is_strided(t) and hasattr(t, "fake_mode") for t in tensors)
        or all(map(_plainly_contiguous, tensors))
        or _UNREPEATABLE.intersection(op.tags)
    ):
        return results
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    try:
        with proxy_tensor.disable_proxy_modes_tracing():
            fakes = iter(tree_leaves(op(*args, **kwargs)))
    except GuardOnDataDependentSymNode:  # only the decomposition can take this size
        return results

    def mend(result: Any) -> Any:
        fake: Any = next(fakes, None)
        if not (_has_order(result) and _has_order(fake)):
            return result
        if example(fake.shape) != example(result.shape) or not lies_in(fake, order_of(fake)):
            return result
        return reordered(result, order_of(fake))

    with proxy_mode:
        return tree_map(mend, results)


def _idle_dropout(original: Function, input: Tensor, p: float, train: bool | None) -> Tensor:
    """Eager returns the input itself. The decomposition's clone would close its gaps."""
    if (train and p != 0) or not is_strided(input) or lies_in(input, order_of(input)):
        return original(input, p, train)
    return torch.ops.aten.alias.default(input)


def install(edit: Edit) -> None:
    edit.need(torch._prims_common, "are_strides_like_channels_last_or_false")
    edit.wrap(FakeTensorMode, "_dispatch_impl", _fake)
    edit.wrap(proxy_tensor, "maybe_handle_decomp", _decomposition)
    wrap_composite(edit, torch.ops.aten.dropout.default, _idle_dropout)
    for name in (*ANY_DEVICE, *CPU_ONLY):
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        wrap_composite(edit, op, partial(_early_decomposition, op))


def demo(device: str) -> Demo:
    sense = ops().sense

    def fn(x: Any, y: Any) -> Any:
        return sense(torch.xlogy(x, y.abs() + 1))

    return Demo(fn, [(rand(device, 6, 10), rand(device, 10, 6).t())])
