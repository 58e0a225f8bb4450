"""An in-place update reads elements that it has already written: a shift, a flip, an `index_put`.

Inductor computes the new values in the kernel that stores them, whatever positions of the same
tensor that kernel reads. Here such values are computed into a buffer of their own first.

https://github.com/pytorch/pytorch/issues/198270
https://github.com/pytorch/pytorch/issues/198033
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir, lowering
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V

from ...base import record
from ...base.edit import Edit, Function
from .._infra.demo import Demo, rand
from ._reads import clashes, computed, memory_of, reads_of

_NAME = "alias.self_read"


def _apart(x: Any) -> Any:
    what = "reads other elements of the tensor that it updates, so they are read first"
    record.note(_NAME, V.graph.current_node, what, copies=True)
    copy = lowering.clone(x)
    copy.realize()
    return copy


def _realize_into(
    original: Function, cls: Any, src: Any, dst: Any, unsafe_alias: bool = False
) -> Any:
    dst.realize()
    V.graph.mark_buffer_mutated(dst.get_name())  # as torch does: it computes most readers
    if clashes(computed(src) if unsafe_alias else src, dst):
        return original(cls, _apart(src), dst)
    return original(cls, src, dst, unsafe_alias)


def _index_put(
    original: Function, self: Any, indices: Any, values: Any, *args: Any, **kwargs: Any
) -> Any:
    def safe(x: Any, indirect_too: bool) -> Any:
        if x is None or memory_of(x) is memory_of(self):
            return x and _apart(x)
        reads = reads_of(x, self)
        return _apart(x) if any(indirect_too or not r.is_indirect() for r in reads) else x

    # torch computes values that are gathered from the tensor first, unless that is needless.
    indices = [safe(index, indirect_too=True) for index in indices]
    return original(self, indices, safe(values, indirect_too=False), *args, **kwargs)


def _foreach(original: Function, targets: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Its updates run side by side, so none may read what another writes."""
    names = {ir.try_get_name(target): n for n, target in enumerate(targets)}

    def safe(x: Any, place: int | None = None) -> Any:
        if isinstance(x, (list, tuple)):
            return [safe(each, n) for n, each in enumerate(x)]
        read = x.get_read_names() if isinstance(x, ir.TensorBox) else ()
        if any(names.get(name, place) != place for name in read):
            x = _apart(x)
            V.graph.no_fuse_buffer_names.add(x.get_name())  # or the kernel would take it back in
        return x

    return original(targets, *map(safe, args), **kwargs)


def _fusable(original: Function, self: Any, weak_dep: Any, node1: Any, node2: Any) -> bool:
    """After an earlier update, the same memory is read under that update's name."""
    if not original(self, weak_dep, node1, node2):
        return False
    real = self.mutation_real_name
    memory = real[weak_dep.mutating_buf]
    write = next(w for w in node2.read_writes.writes if w.name == weak_dep.mutating_buf)
    reads = (r for r in node1.read_writes.reads if r.name != memory == real.get(r.name))
    if all(
        type(r) is not type(write) or (r.index, r.size) == (write.index, write.size) for r in reads
    ):
        return True
    node = next(iter(node2.get_nodes()[0].node.origins), "an update")
    record.note(_NAME, node, "gets a kernel of its own, after one that reads other elements", True)
    return False


def install(edit: Edit) -> None:
    edit.need(ir, "try_get_name")
    edit.need(GraphLowering, "no_fuse_buffer_names", "mark_buffer_mutated")
    edit.need(Scheduler, "mutation_real_name")
    edit.wrap(ir.MutationLayoutSHOULDREMOVE, "realize_into", _realize_into)
    edit.wrap(lowering, "index_put_impl_", _index_put)
    edit.wrap(Scheduler, "fusable_weak_dep", _fusable)
    for op in lowering.inplace_foreach_ops:
        edit.wrap(lowering.lowerings, op, _foreach)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(line: Tensor, a: Tensor, b: Tensor) -> Tensor:
        line[2:] = line[:-2].clone()
        torch._foreach_copy_([a, b], torch._foreach_add([a, b], [b, a * 2]))
        return line

    return Demo(fn, [(rand(device, 7, 5), rand(device, 6, 6), rand(device, 6, 6))])
