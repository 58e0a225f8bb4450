"""A convolution with an unbacked size crashes, or gives wrong numbers where strides go unchecked.

With a batch, length, height or width that depends on the data, torch's fake rule gives up and
promises a contiguous result, while the kernel, handed channels-last operands, returns a
channels-last one. Here torch's own rule is asked about a static stand-in instead, so the answer
knows the device, 1x1 kernels and single channels. The kernel can still choose otherwise for some
size: conv.lowering holds it to the promise. For any sizes, `_groups` corrects one case of the rule.

Related: https://github.com/pytorch/pytorch/pull/154089
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, _meta_registrations
from torch._subclasses import fake_impls

from ...base.edit import Edit, Function
from ...base.examples import example, has_unbacked, is_unbacked
from ...base.formats import in_words
from ...base.layouts import dense, lies_in, order_of
from ...base.operators import named_arguments
from .._hooks.fakes import corrected, need_correcting
from .._infra.demo import Demo, masks, rand
from ._groups import is_made_contiguous

aten = torch.ops.aten
_NAME = "conv.format"
_GEOMETRY = ("stride", "padding", "dilation", "transposed", "groups")


def _output_shape(named: dict[str, Any]) -> list[Any]:
    return _meta_registrations.calc_conv_nd_return_shape(
        named["input"],
        named["weight"],
        *(named[key] for key in _GEOMETRY),
        named["output_padding"] if named["transposed"] else None,
    )


def _stand_in_size(named: dict[str, Any], output_shape: list[Any]) -> int | None:
    """A value for the unbacked symbols at which no size is a special case, and none is huge."""
    x, weight = named["input"], named["weight"]
    sizes = [n for n in (x.size(0), *x.shape[2:], *output_shape) if is_unbacked([n])]
    for guess in (8**power for power in range(1, 8)):
        if all(n >= 2 for n in example(sizes, guess)) and weight.dim() == x.dim():
            return guess
    return None


def _by_groups(fake_mode: Any, named: dict[str, Any], result: Tensor) -> Tensor:
    with fake_mode:
        if "grad_output" not in named and is_made_contiguous(named, result):
            what = "is traced contiguous, as groups of one value are in eager"
            return corrected(result.new_empty(result.shape), _NAME, aten.convolution.default, what)
    return result


def _fake(original: Function, fake_mode: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    named = named_arguments(func, args, kwargs)
    x, weight, grad = named["input"], named["weight"], named.get("grad_output")
    if is_unbacked([x.size(1), *weight.shape]):
        return original(fake_mode, func, *args, **kwargs)
    if not has_unbacked(x):
        return _by_groups(fake_mode, named, original(fake_mode, func, *args, **kwargs))
    shape = _output_shape(named) if grad is None else list(grad.shape)
    guess = _stand_in_size(named, shape)
    if guess is None:
        return original(fake_mode, func, *args, **kwargs)

    def stand_in(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            size, stride = example(value.shape, guess), example(value.stride(), guess)
            return torch.empty_strided(size, stride, dtype=value.dtype, device=value.device)
        if isinstance(value, (list, tuple)):
            return example(value, guess)
        return example([value], guess)[0]

    def in_same_format(model: torch.Tensor | None, size: Any) -> torch.Tensor | None:
        if model is None:
            return None
        if lies_in(model, range(model.dim())):
            return model.new_empty(size)
        result = model.new_empty_strided(size, dense(size, order_of(model)))
        what = f"is traced {in_words(order_of(model))} for a data-dependent size, as in eager"
        return corrected(result, _NAME, func, what)

    with fake_mode:
        static = {key: stand_in(value) for key, value in named.items()}
    answer = _by_groups(fake_mode, static, original(fake_mode, func, **static))
    with fake_mode:
        if grad is None:
            return in_same_format(answer, shape)
        return tuple(map(in_same_format, answer, (x.shape, weight.shape, named["bias_sizes"])))


def _as_convolution(fake_mode: Any, func: Any, *args: Any) -> Any:
    rule = fake_impls.op_implementations_dict[aten.convolution.default]
    return rule(fake_mode, aten.convolution.default, *args[:9])


def install(edit: Edit) -> None:
    rules = fake_impls.op_implementations_dict
    need_correcting(edit)
    edit.need(_meta_registrations, "calc_conv_nd_return_shape")
    edit.wrap(rules, aten.convolution.default, _fake)
    edit.wrap(rules, aten.convolution_backward.default, _fake)
    for op in (aten._convolution.default, aten._convolution.deprecated):
        if op in rules:
            edit.wrap(rules, op, _fake)
        else:
            edit.replace(rules, op, _as_convolution)


SYMPTOM = "wrong strides"


def demo(device: str) -> Demo:
    def fn(x: Tensor, weight: Tensor, keep: Tensor) -> Tensor:
        return torch.conv2d(x[keep], weight).relu()

    x, weight = rand(device, 6, 4, 7, 7), rand(device, 5, 4, 3, 3, last=True)
    return Demo(fn, [(x, weight, keep) for keep in masks(device, 6, 3, 1, 0)])
