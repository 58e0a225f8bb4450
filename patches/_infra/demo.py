"""What the patches' demos are made of."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

# Inductor pads strides on GPUs only; this takes the same path on a CPU.
PADDING = {"disable_padding_cpu": False}
WIDE = 1026  # over the padding threshold of 1024, and not a multiple of 32


class Demo(NamedTuple):
    """A program that compiles to something other than eager, unless it is patched."""

    fn: Callable[..., Any]
    calls: list[tuple[Any, ...]]
    dynamic: bool = False
    config: Mapping[str, Any] = {}  # Inductor's
    strides: tuple[int, ...] | None = None  # of the result, where it should not have eager's
    export: bool = False
    then: Callable[..., Any] | None = None  # what the caller does with the results
    code: Callable[[str], bool] | None = None  # what has to hold of the generated code


def rand(device: str, *shape: int, last: bool = False, grad: bool = False) -> torch.Tensor:
    """A random tensor. With `last`, dimension 1 is innermost in memory."""
    if last:
        tensor = torch.randn(shape[0], *shape[2:], shape[1], device=device).movedim(-1, 1)
    else:
        tensor = torch.randn(*shape, device=device)
    return tensor.requires_grad_(grad)


def masks(device: str, size: int, *counts: int) -> list[torch.Tensor]:
    """For each count, a mask with that many entries set."""
    return [torch.arange(size, device=device) >= size - count for count in counts]


def any_batch(tensor: torch.Tensor) -> torch.Tensor:
    torch._dynamo.mark_dynamic(tensor, 0)
    return tensor


@functools.cache
def ops() -> Any:
    """The probes, one with effects too, an op with a wrong fake, and one without autograd."""
    from .probes import sense

    def define(name: str, kernel: Any, fake: Any) -> None:
        qualified, schema = f"strideguard_demo::{name}", "(Tensor x) -> Tensor"
        op = torch.library.custom_op(qualified, kernel, mutates_args=(), schema=schema)
        op.register_fake(fake)

    def bump_(x: torch.Tensor) -> None:
        x.data.add_(1)

    define("wrong_fake", lambda x: x.contiguous() * 2, torch.empty_like)
    define("sense_in_order", lambda x: sense(x), lambda x: x.new_empty(x.shape))
    torch.library.define("strideguard_demo::bump_", "(Tensor(a!) x) -> ()")
    torch.library.impl("strideguard_demo::bump_", "default", bump_)
    torch.library.register_fake("strideguard_demo::bump_", lambda x: None)
    namespace = torch.ops.strideguard_demo
    effects = torch._higher_order_ops.effects
    effects._register_effectful_op(namespace.sense_in_order.default, effects._EffectType.ORDERED)
    return namespace
