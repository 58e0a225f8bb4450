"""Custom ops whose results show the layout that they were handed. Repros contain this text."""

import math

import torch


def stamp(x: torch.Tensor, offset: bool) -> float:
    """A number that changes with any stride that matters and, if asked, the storage offset."""
    steps = enumerate(zip(x.shape, x.stride(), strict=True))
    return 3 * math.sin(
        offset * x.storage_offset() + sum((d + 1) * s for d, (n, s) in steps if n > 1)
    )


@torch.library.custom_op("strideguard_demo::sense", mutates_args=())
def sense(x: torch.Tensor, offset: bool = True) -> torch.Tensor:
    return x.clone(memory_format=torch.contiguous_format).add_(stamp(x, offset))


@torch.library.custom_op("strideguard_demo::sense_", mutates_args=["x"])
def sense_(x: torch.Tensor, offset: bool = True) -> None:
    x.add_(stamp(x, offset))


@torch.library.custom_op("strideguard_demo::rotate_", mutates_args=["target"])
def rotate_(target: torch.Tensor, source: torch.Tensor) -> None:
    """It reads rows of `source` after it has written rows of `target`."""
    for row in range(len(source)):
        target[(row + 1) % len(source)] = source[row]


sense.register_fake(lambda x, offset=True: x.new_empty(x.shape))
sense.register_autograd(lambda ctx, grad: (grad, None)[: len(ctx.needs_input_grad)])
