"""Ops with one layout fault each, and sound ones. Also the rows of the comparison in the docs."""

import ctypes
import time

import torch
from torch import Tensor


def op(kernel=None, *, fake=lambda x, *_: x.new_empty(x.shape), **options):
    def define(kernel):
        options.setdefault("mutates_args", ())
        defined = torch.library.custom_op(f"planted::{kernel.__name__}", kernel, **options)
        if not options["mutates_args"]:
            defined.register_fake(fake)
        return defined

    return define(kernel) if kernel else define


def dense(x):
    return x.clone(memory_format=torch.contiguous_format)


def as_if(x, strides, offset=None):
    """What a kernel reads that takes these strides for granted."""
    return dense(x.as_strided(x.shape, strides, x.storage_offset() if offset is None else offset))


def as_if_contiguous(x):
    return as_if(x, dense(x).stride())


@op
def sound(x: Tensor, y: Tensor) -> Tensor:
    return dense(x * y)


sound.register_autograd(
    lambda ctx, grad: tuple(grad * t for t in ctx.saved_tensors[::-1]),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@op
def refuses(x: Tensor) -> Tensor:
    if not x.is_contiguous():
        raise ValueError("x must be contiguous")
    return x * 2


@op
def noisy(x: Tensor) -> Tensor:
    return dense(x + torch.rand_like(x))


@op(tags=(torch.Tag.needs_contiguous_strides,))
def tagged_contiguous(x: Tensor) -> Tensor:
    return as_if_contiguous(x)


@op(fake=lambda x: torch.empty_like(x))
def fake_follows_input(x: Tensor) -> Tensor:
    return dense(x) * 2


@op
def fake_is_contiguous(x: Tensor) -> Tensor:
    return x * 2


@op
def fake_misses_transpose(x: Tensor) -> Tensor:
    return dense(x.mT).mT


@op
def ignores_strides(x: Tensor, y: Tensor) -> Tensor:
    return dense(x) + as_if_contiguous(y)


@op
def ignores_offset(x: Tensor) -> Tensor:
    return as_if(x, x.stride(), offset=0)


@op
def ignores_row_padding(x: Tensor) -> Tensor:
    return as_if_contiguous(x) if x.stride(-1) == 1 and 0 not in x.stride() else dense(x)


@op
def ignores_broadcast(x: Tensor) -> Tensor:
    return as_if_contiguous(x) if 0 in x.stride() else dense(x)


@op
def trusts_unit_stride(x: Tensor) -> Tensor:
    """It takes the stride of dimension 1, whose size may be 1, for the length of a row."""
    x = x.contiguous()
    return dense(x) / x.stride(1)


@op
def gradient_ignores_strides(x: Tensor) -> Tensor:
    return dense(x)


gradient_ignores_strides.register_autograd(lambda ctx, grad: as_if_contiguous(grad))


@op
def backward_fake_follows_input(x: Tensor) -> Tensor:
    return dense(x) * 2


backward_fake_follows_input.register_autograd(lambda ctx, grad: fake_follows_input(grad))


@op
def writes_its_input(x: Tensor) -> Tensor:
    return dense(x if x.is_contiguous() else x.mul_(1.5) / 1.5)


@op(mutates_args=["x"])
def loses_the_write(x: Tensor) -> None:
    x.contiguous().add_(1)


@op
def returns_its_input(x: Tensor) -> Tensor:
    return x.contiguous() if x.storage_offset() else dense(x)


@op
def segfaults(x: Tensor) -> Tensor:
    if x.storage_offset():
        ctypes.string_at(0)
    return dense(x)


@op
def hangs(x: Tensor) -> Tensor:
    if x.storage_offset():
        time.sleep(1000)
    return dense(x)


@op(tags=(torch.Tag.flexible_layout,))
def wrongly_flexible(x: Tensor) -> Tensor:
    return as_if_contiguous(x)
