"""A dimension whose symbolic size is known to be 1 is broadcast as if it were longer.

The index of an `expand` stays put only for the number 1, and so walks on through memory for a size
such as `n // 2 - 104`. Here it stays put for both.
"""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor.sizevars import SizeVarAllocator
from torch._inductor.virtualized import V

from ...base import record
from ...base.edit import Edit, Function
from .._infra.demo import Demo


def _make_reindexer(original: Function, self: Any) -> Function:
    reindex, is_one = original(self), V.graph.sizevars.is_size_one_or_false
    sizes = zip(reversed(self.data.get_size()), reversed(self.get_size()), strict=False)
    ones = [-1 - n for n, (old, new) in enumerate(sizes) if old not in (1, new) and is_one(old)]
    if not ones:
        return reindex
    node = V.graph.current_node or "a broadcast"
    record.note("view.size_one", node, "broadcasts a symbolic size that is known to be 1")

    def staying(index: Any) -> list[Any]:
        found = list(reindex(index))
        for dim in ones:
            found[dim] = sympy.S.Zero
        return found

    return staying


def install(edit: Edit) -> None:
    edit.need(SizeVarAllocator, "is_size_one_or_false")
    edit.wrap(ir.ExpandView, "make_reindexer", _make_reindexer)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(blocks: Tensor) -> Tensor:
        scales, gain = blocks.split([4, blocks.size(1) - 4], 1)
        return gain.view(torch.int16).float() * scales.float()

    blocks = torch.arange(30, dtype=torch.uint8, device=device).view(5, 6)
    return Demo(fn, [(blocks,)], dynamic=True)
