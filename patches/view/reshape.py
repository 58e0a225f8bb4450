"""A reshape with an unbacked size gives wrong numbers, or asserts that the size is 1.

The indexer pairs old and new dimensions by comparing sizes. Where a comparison cannot be decided,
it pairs them anyway and records their equality as a fact. Here only proven equalities count,
and without them the index goes through the flat position, which is always right.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import sympy
from torch import Tensor
from torch._inductor import ir
from torch._inductor.sizevars import SizeVarAllocator
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    free_unbacked_symbols,
)
from torch.utils._sympy.functions import FloorDiv, ModularIndexing

from ...base import record
from ...base.edit import Edit, Function
from ...base.layouts import dense
from .._infra.demo import Demo, masks, rand


def _through_flat_position(old_size: Sequence[Any], new_size: Sequence[Any]) -> Function:
    old_steps, new_steps = (dense(size, range(len(size))) for size in (old_size, new_size))

    def reindex(index: Sequence[Any]) -> tuple[Any, ...]:
        flat = sympy.Add(*(i * step for i, step in zip(index, new_steps, strict=True)))
        return tuple(
            ModularIndexing(flat, step, size) if dim else FloorDiv(flat, step)
            for dim, (step, size) in enumerate(zip(old_steps, old_size, strict=True))
        )

    return reindex


class _Thread(threading.local):
    strict = False


_thread = _Thread()


def _tell() -> None:
    what = "indexes by the flat position, because data-dependent sizes cannot be compared"
    record.note("view.reshape", V.graph.current_node, what)


def _check_equals(original: Function, self: Any, left: Any, right: Any) -> Any:
    if not _thread.strict:
        return original(self, left, right)
    if not self.statically_known_equals(left, right):
        _tell()
        raise AssertionError(f"{left} == {right} is not known")
    return None


def _indexer(
    original: Function, cls: type, old_size: Any, new_size: Any, dense_dim: Any = None
) -> Function:
    if dense_dim is not None or not free_unbacked_symbols([*old_size, *new_size]):
        return original(cls, old_size, new_size, dense_dim)
    before, _thread.strict = _thread.strict, True
    try:
        return original(cls, old_size, new_size)
    except (AssertionError, GuardOnDataDependentSymNode, IndexError):
        _tell()
        return _through_flat_position(old_size, new_size)
    finally:
        _thread.strict = before


def install(edit: Edit) -> None:
    edit.wrap(SizeVarAllocator, "check_equals", _check_equals)
    edit.wrap(ir.View, "dynamic_reshape_indexer", _indexer)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor, bias: Tensor, keep: Tensor) -> Tensor:
        return (x[keep] + bias).view(-1, 4).softmax(-1)

    x, bias = rand(device, 8, 12), rand(device, 12)
    return Demo(fn, [(x, bias, keep) for keep in masks(device, 8, 4, 6)])
