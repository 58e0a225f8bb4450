"""The few rules by which ATen's kernels lay out their results.

A rule is given the call and one result, and returns the order of that result's dimensions in
memory, outermost first, or None where it has nothing to say.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from ...base.examples import example, is_unbacked
from ...base.formats import channels_last_order, looks_channels_last, suggests_channels_last
from ...base.layouts import dense, lies_in, may_overlap, order_of
from ...base.operators import named_arguments
from ._iterator import iteration_order, operands_of


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def device_of(tensors: Sequence[Tensor]) -> str:
    """The type of device whose kernel runs: an index or a scalar may be on the CPU."""
    return next((t.device.type for t in tensors if t.device.type != "cpu"), "cpu")


class Call:
    """An op's arguments by name, and those that are tensors, which a rule's `position` counts."""

    def __init__(self, op: Any, args: Any, kwargs: Any) -> None:
        self.named = named_arguments(op, args, kwargs)
        self.tensors = tensors_in((args, kwargs))
        self.device = device_of(self.tensors)
        self.with_scalar = "other" in self.named and not isinstance(self.named["other"], Tensor)


Rule = Callable[[Call, Tensor], Sequence[int] | None]


def contiguous(call: Call, result: Tensor) -> Sequence[int]:
    return range(result.dim())


def contiguous_without_grad(call: Call, result: Tensor) -> Sequence[int] | None:
    return None if result.requires_grad else range(result.dim())


def counted_outermost(call: Call, result: Tensor) -> Sequence[int]:
    """The dimension whose size depends on the data is outermost."""
    return sorted(range(result.dim()), key=lambda dim: not is_unbacked([result.size(dim)]))


def suggested(position: int) -> Rule:
    """Channels-last if that argument looks channels-last, and contiguous otherwise."""

    def rule(call: Call, result: Tensor) -> Sequence[int]:
        model = call.tensors[position]
        last = model.dim() == result.dim() and suggests_channels_last(model)
        return channels_last_order(result.dim()) if last else range(result.dim())

    return rule


def dense_or_suggested(position: int) -> Rule:
    """As `suggested`, but an argument that is contiguous counts as contiguous."""

    def rule(call: Call, result: Tensor) -> Sequence[int] | None:
        model = call.tensors[position]
        if lies_in(model, range(model.dim())):
            return range(result.dim())
        if model.dim() in (4, 5) and lies_in(model, channels_last_order(model.dim())):
            return channels_last_order(result.dim()) if model.dim() == result.dim() else None
        return suggested(position)(call, result)

    return rule


def last_in_training(call: Call, result: Tensor) -> Sequence[int] | None:
    """CUDA's gradient of batch norm keeps channels-last only in training, for a dense input."""
    model, is_training = call.tensors[1], call.named.get("train", call.named.get("update"))
    is_last = model.dim() in (4, 5) and lies_in(model, channels_last_order(model.dim()))
    return (suggested(1) if is_training and is_last else contiguous)(call, result)


@functools.cache
def _shuffle_keeps_format() -> bool:
    """CUDA runs a kernel that is made of other ops, so it can be asked on a CPU."""
    kernel = torch.ops.aten.native_channel_shuffle.default._op_dk
    with _disable_current_modes(), no_python_dispatcher():
        images = torch.empty(2, 4, 2, 2, device="cpu", memory_format=torch.channels_last)
        return not kernel(torch.DispatchKey.CompositeImplicitAutograd, images, 2).is_contiguous()


def shuffled(call: Call, result: Tensor) -> Sequence[int] | None:
    return (suggested(0) if _shuffle_keeps_format() else contiguous)(call, result)


def rolled(call: Call, result: Tensor) -> Sequence[int]:
    """Each roll joins two slices, and is channels-last if both of them look so."""
    sizes, strides = example(call.tensors[0].shape), example(call.tensors[0].stride())
    order: Sequence[int] = range(len(sizes))
    for shift, dim in zip(example(call.named["shifts"]), call.named.get("dims", ()), strict=False):
        head, last = shift % max(sizes[dim], 1), True
        for length in (head, sizes[dim] - head):
            part = list(sizes)
            part[dim] = length
            last &= looks_channels_last(part, strides)
        order = channels_last_order(len(sizes)) if last else range(len(sizes))
        strides = dense(sizes, order)
    return order


def follows(*positions: int, copied: int | None = None) -> Rule:
    """As TensorIterator lays out a result of these arguments, or of all: the first one leads.

    The argument at `copied` reaches it as a contiguous temporary.
    """

    def rule(call: Call, result: Tensor) -> Sequence[int] | None:
        chosen = [call.tensors[p] for p in positions if p < len(call.tensors)] or call.tensors
        if any(tensor.dim() > result.dim() for tensor in chosen):
            return None
        operands = operands_of(chosen, result, call.with_scalar)
        if copied is not None:
            shape = operands[copied][0]
            operands[copied] = shape, dense(shape, range(len(shape)))
        return iteration_order(example(result.shape), operands)

    return rule


def times_a_power(call: Call, result: Tensor) -> Sequence[int] | None:
    """`ldexp` takes the power of a number, which is contiguous, unless it needs another type."""
    model = call.tensors[0]
    plain = model.dtype == torch.float32 or not (model.is_floating_point() or model.is_complex())
    return follows(copied=1 if plain else None)(call, result)


def scaled(call: Call, result: Tensor) -> Sequence[int] | None:
    """As `follows`. Only with an `alpha` is the fake computed in two steps, and so wrong."""
    return follows()(call, result) if "alpha" in call.named else None


def contiguous_if_overlapping(call: Call, result: Tensor) -> Sequence[int] | None:
    return range(result.dim()) if may_overlap(call.tensors[0]) else None


def if_complex(rule: Rule) -> Rule:
    return lambda call, result: rule(call, result) if call.tensors[0].is_complex() else None


def tested_by_parts(call: Call, result: Tensor) -> Sequence[int] | None:
    """`isinf` looks at the real part of a complex number first, and at an integer not at all."""
    model, sizes = call.tensors[0], example(result.shape)
    if model.is_complex():
        return iteration_order(sizes, [(sizes, [2 * step for step in example(model.stride())])])
    return None if model.is_floating_point() else like(call, result)


def halved(call: Call, result: Tensor) -> Sequence[int]:
    """As `follows`, of the halves of its argument."""
    sizes = example(result.shape)
    return iteration_order(sizes, [(sizes, example(call.tensors[0].stride()))])


def like(call: Call, result: Tensor, position: int = 0) -> Sequence[int] | None:
    """As `empty_like` of the first argument: its own strides, or without its gaps if it has any."""
    model = call.tensors[position]
    asked = call.named.get("memory_format") not in (None, torch.preserve_format)
    if asked or example(model.shape) != example(result.shape):
        return None
    order = order_of(model)
    return order if lies_in(model, order) else follows(position)(call, result)


like_second = functools.partial(like, position=1)


def like_if_broadcast(call: Call, result: Tensor) -> Sequence[int] | None:
    """A scatter keeps the strides of its first argument, unless that repeats elements."""
    model = call.tensors[0]
    steps = zip(example(model.shape), example(model.stride()), strict=True)
    return like(call, result) if any(n > 1 and not stride for n, stride in steps) else None
