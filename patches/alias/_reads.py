"""Which elements of a buffer a value in Inductor's IR reads."""

from __future__ import annotations

from typing import Any

import sympy
from torch._inductor import ir
from torch._inductor.dependencies import MemoryDep
from torch._inductor.virtualized import V

from ...base.overlap import Window, meet


def memory_of(x: Any) -> Any:
    """The box that holds, or will hold, the buffer of `x`."""
    while isinstance(x, (ir.TensorBox, ir.BaseView)):
        x = x.data
    return x


def computed(x: Any) -> Any:
    """The loops that fill the buffer `x`, if it is one that Inductor computes."""
    inner = getattr(memory_of(x), "data", None)
    return inner.data if isinstance(inner, ir.ComputedBuffer) else x


def reads_of(x: Any, target: Any) -> list[MemoryDep]:
    """The loads from the memory of `target` that computing `x`, element by element, takes."""
    name = ir.try_get_name(target)
    if name is None or name not in x.get_read_names():
        return []
    loops = ir.Pointwise(
        device=x.get_device(), dtype=x.get_dtype(), inner_fn=x.make_loader(), ranges=x.get_size()
    )
    return [read for read in loops.get_reads() if read.name == name]


def _terms(read: MemoryDep) -> tuple[Any, list[Any]] | None:
    """The offset and the strides, if the index is made of no more."""
    index = sympy.expand(read.index)
    strides = [index.coeff(var) for var in read.var_names]
    offset = sympy.expand(index - sum(s * v for s, v in zip(strides, read.var_names, strict=True)))
    plain = not any(part.free_symbols & set(read.var_names) for part in (offset, *strides))
    return (offset, strides) if plain and not read.is_indirect() else None


def _may_meet(read: MemoryDep, write: MemoryDep) -> bool:
    first, second = _terms(read), _terms(write)
    if first is None or second is None:
        return True
    sides = [(sympy.expand(first[0] - second[0]), read.size, first[1]), (0, write.size, second[1])]
    if not any(sympy.sympify(n).free_symbols for o, size, s in sides for n in (o, *size, *s)):
        return meet(*(Window(int(o), (*map(int, size),), (*map(int, s),)) for o, size, s in sides))
    known = V.graph.sizevars
    if not all(known.statically_known_geq(stride, 0) for *_, s in sides for stride in s):
        return True
    ends = [
        o + sum((n - 1) * step for n, step in zip(size, s, strict=True)) for o, size, s in sides
    ]
    return not any(known.statically_known_lt(ends[n], sides[1 - n][0]) for n in (0, 1))


def clashes(source: Any, target: Any) -> bool:
    """Whether storing `source` into `target` could read an element after another step wrote it."""
    if not (reads := reads_of(source, target)):
        return False
    (write,) = reads_of(target, target) or [None]
    others = [read for read in reads if write is None or read.index != write.index]
    return any(write is None or _may_meet(read, write) for read in others)
