"""Pooling a channels-last image to one pixel, which ATen does in a way of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import _prims_common

from ...base import record
from ...base.edit import Function
from ...base.examples import has_unbacked
from ...base.formats import FORMATS


def global_pool(original: Function, x: torch.Tensor, output_size: Sequence[Any]) -> torch.Tensor:
    """ATen makes this result channels-last with `as_strided_`, which needs a backed size."""
    rank = len(output_size) + 2
    is_global = rank == x.dim() and all(isinstance(n, int) and n == 1 for n in output_size)
    if (
        not (is_global and has_unbacked(x))
        or _prims_common.suggest_memory_format(x) != FORMATS[rank]
    ):
        return original(x, output_size)
    what = "keeps channels-last for a data-dependent size"
    record.note_traced("conv.followers", f"aten.adaptive_avg_pool{rank - 2}d.default", what)
    means = x.mean(list(range(2, rank)))
    return means.view(x.size(0), *output_size, x.size(1)).movedim(-1, 1)
