"""Ops that Inductor is taught to get wrong, in ways that no patch knows of."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch._inductor import lowering


def op(name, kernel, fake=lambda x: x.new_empty(x.shape)):
    made = torch.library.custom_op(
        f"miscompiled::{name}", kernel, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    made.register_fake(fake)
    return made


def drop(made, instead=lambda x: x):
    lowering.register_lowering(made._opoverload)(instead)
    return made


def double(x):
    return x.contiguous() * 2


sound = op("sound", double)
sound.register_autograd(lambda ctx, grad: sound(grad))
gain = drop(op("gain", double))
gain.register_autograd(lambda ctx, grad: grad * 2)
wrong_backward = op("wrong_backward", double)
wrong_backward.register_autograd(lambda ctx, grad: gain(grad))
slightly = drop(op("slightly", double), lambda x: lowering.mul(x, 2.2))
slightly.register_autograd(lambda ctx, grad: grad * 2)
wrong_fake = op("wrong_fake", double, torch.empty_like)


@contextmanager
def tanh_as_sin():
    """For programs that cannot call a custom op. No sound program is served their code."""
    tanh, sin = torch.ops.aten.tanh.default, torch.ops.aten.sin.default
    with (
        mock.patch.dict(lowering.lowerings, {tanh: lowering.lowerings[sin]}),
        torch.compiler.config.patch(cache_key_tag="tanh as sin"),
    ):
        yield
