"""Custom ops whose results show the layout that they were handed. Repros contain this text."""

import math

import torch


def stamp(x: torch.Tensor) -> float:
    """A number that changes with the storage offset and with any stride that matters."""
    steps = enumerate(zip(x.shape, x.stride(), strict=True))
    return 3 * math.sin(x.storage_offset() + sum((d + 2) * s for d, (n, s) in steps if n > 1))


@torch.library.custom_op("strideguard_demo::sense", mutates_args=())
def sense(x: torch.Tensor) -> torch.Tensor:
    return x.clone(memory_format=torch.contiguous_format).add_(stamp(x))


@torch.library.custom_op("strideguard_demo::sense_", mutates_args=["x"])
def sense_(x: torch.Tensor) -> None:
    x.add_(stamp(x))


sense.register_fake(lambda x: x.new_empty(x.shape))
sense.register_autograd(lambda ctx, grad: grad)
