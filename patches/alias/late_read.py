"""On a CPU, a value that is computed from an updated tensor holds what it had before the update.

To fuse two kernels of different shapes, the C++ backend works out the loops of one again, and with
them what it reads. It then forgets which update those reads wait for. Here they keep it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._inductor.dependencies import MemoryDep
from torch._inductor.scheduler import SchedulerNode
from torch.utils._ordered_set import OrderedSet

from ...base import record
from ...base.edit import Edit, Function
from .._infra.demo import Demo, rand


def _recompute(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    before = self.read_writes.reads
    original(self, *args, **kwargs)
    if not {dep.name for dep in before} <= {dep.name for dep in self.read_writes.reads}:
        added = OrderedSet(dep for dep in before if not isinstance(dep, MemoryDep))
        self.set_read_writes(self.read_writes.rename(self.mutation_renames).with_read(added))
        node = self.node.get_origin_node() or next(iter(self.node.origins), "a kernel")
        record.note("alias.late_read", node, "stays after the update of what it reads")


def install(edit: Edit) -> None:
    edit.need(SchedulerNode, "set_read_writes", "read_writes", "mutation_renames")
    edit.wrap(SchedulerNode, "recompute_size_and_body", _recompute)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
        x.index_add_(0, (torch.arange(4, device=x.device) + 1) % 4, x + 1)
        y = x.cos()
        return y, y * gain

    return Demo(fn, [(rand(device, 4, 8, 4), rand(device, 4))])
