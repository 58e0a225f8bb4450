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


def _stamp(x: torch.Tensor) -> float:
    """A number that changes with the storage offset and with any stride that matters."""
    steps = zip(x.shape, x.stride(), strict=True)
    return float(x.storage_offset() + sum((d + 2) * s for d, (n, s) in enumerate(steps) if n > 1))


@functools.cache
def ops() -> Any:
    """Custom ops whose results show the layout that they were handed."""

    def sense(x: torch.Tensor) -> torch.Tensor:
        return x.contiguous() + _stamp(x)

    def sense_(x: torch.Tensor) -> None:
        x.add_(_stamp(x))

    def contiguous(x: torch.Tensor) -> torch.Tensor:
        return x.new_empty(x.shape)

    def define(name: str, kernel: Any, mutates: tuple[str, ...] = ()) -> Any:
        schema = "(Tensor(a!) x) -> ()" if mutates else "(Tensor x) -> Tensor"
        qualified = f"strideguard_demo::{name}"
        return torch.library.custom_op(qualified, kernel, mutates_args=mutates, schema=schema)

    define("sense", sense).register_fake(contiguous)
    define("sense_", sense_, ("x",))
    define("wrong_fake", lambda x: x.contiguous() * 2).register_fake(torch.empty_like)
    define("sense_in_order", sense).register_fake(contiguous)
    namespace = torch.ops.strideguard_demo
    effects = torch._higher_order_ops.effects
    effects._register_effectful_op(namespace.sense_in_order.default, effects._EffectType.ORDERED)
    return namespace
