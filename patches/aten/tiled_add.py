"""On a CPU, an accumulating scatter of transposed values adds at wrong addresses.

Inductor's kernel for such layouts works in tiles, and moves each index to its row of the tile. The
vector code for an atomic add then moves it once more. Here that code gets the index unmoved.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._inductor import config
from torch._inductor.codegen.cpp import CppTile2DKernel, CppVecKernel

from ...base import record
from ...base.edit import Edit, Function
from .._infra.demo import Demo, rand


def _store(
    original: Function, self: Any, name: str, index: Any, value: Any, mode: Any = None
) -> Any:
    is_atomic = mode == "atomic_add" and (config.cpp.dynamic_threads or self.num_threads != 1)
    if not is_atomic or self.need_vec_transpose(self.rename_indexing(index)):
        return original(self, name, index, value, mode)
    record.note("aten.tiled_add", "atomic_add", "finds its address in a tile")
    return CppVecKernel.store(self, name, index, value, mode)


def install(edit: Edit) -> None:
    edit.need(CppTile2DKernel, "need_vec_transpose", "rename_indexing", "num_threads")
    edit.wrap(CppTile2DKernel, "store", _store)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(rows: Tensor, at: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return rows.index_put_((at,), x * y, accumulate=True)

    # The rows that no index names are room for the stray writes.
    rows, at = torch.zeros(4, 16, 16, device=device), torch.tensor([0], device=device)
    x, y = rand(device, 1, 16, 16).mT, rand(device, 1, 16, 16)
    return Demo(fn, [(rows, at, x, y)], config={"cpp.simdlen": None, "cpp.dynamic_threads": True})
