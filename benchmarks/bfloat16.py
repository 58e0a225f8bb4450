"""Products in bfloat16 at a usable speed, on a CPU without instructions for them."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

_PRODUCTS = "mm mm.out addmm addmm.out bmm bmm.out convolution convolution_backward"


def _kernel(packet: Any, own: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    if args[0].dtype != torch.bfloat16:
        return own.call_boxed(keys, *args, **kwargs)
    out = kwargs.pop("out", None)
    with torch.autocast("cpu", enabled=False):
        result = packet.default(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs)
    if out is not None:
        return out.resize_(result.shape).copy_(result)
    return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, result)


@contextmanager
def fast_products(device: str) -> Iterator[bool]:
    """Yields whether they are emulated: added up in float32 and rounded once, as hardware does."""
    if device != "cpu" or torch.cpu._is_avx512_bf16_supported():
        yield False
        return
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in _PRODUCTS.split():
            packet = getattr(torch.ops.aten, name.partition(".")[0])
            own = torch.library.get_kernel(f"aten::{name}", "CPU")
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that a kernel is replaced
                library.impl(name, functools.partial(_kernel, packet, own), "CPU", with_keyset=True)
        yield True
