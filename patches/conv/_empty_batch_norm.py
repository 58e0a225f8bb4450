"""A batch norm in training on a batch that may be empty, whose statistics are then 0 / 0.

Eager leaves the running statistics as they are, and gives the weights a gradient of 0. ATen's
kernel refuses such a batch, so the norm is spelt out here.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...base import record
from ...base.edit import Function
from ...base.examples import is_unbacked


def batch_norm(
    original: Function,
    /,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    *rest: Any,
) -> Tensor:
    count = x.numel()
    if not training or not is_unbacked([count]) or statically_known_true(count >= 1):
        return original(x, weight, bias, mean, variance, training, momentum, eps, *rest)
    record.note_traced("conv.nonempty", "batch_norm", "keeps its statistics if its batch is empty")
    dims, by_channel = [0, *range(2, x.dim())], [-1] + [1] * (x.dim() - 2)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    n = torch.scalar_tensor(math.prod(x.size(d) for d in dims), dtype=wide.dtype, device=x.device)
    centre = wide.sum(dims) / n.clamp(min=1)
    wide = wide - centre.view(by_channel)
    squares = wide.square().sum(dims)
    with torch.no_grad():
        for running, new in ((mean, centre), (variance, squares / (n - 1))):
            if running is not None:
                running.copy_(torch.where(n > 0, running + momentum * (new - running), running))
    scale = (squares / n.clamp(min=1) + eps).rsqrt()
    wide = wide * (scale if weight is None else scale * weight).view(by_channel)
    result = (wide if bias is None else wide + bias.view(by_channel)).to(x.dtype)
    return result.contiguous(memory_format=torch._prims_common.suggest_memory_format(x))
