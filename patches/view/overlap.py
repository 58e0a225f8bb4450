"""Overlapping windows on a computed tensor, as `unfold` makes, hold wrong numbers.

To give them eager's strides, Inductor computes them into a buffer whose elements overlap. If that
buffer takes over the memory of the kernel's input, an element is read again after it was written.
"""

from __future__ import annotations

from typing import Any

from torch._inductor import ir
from torch._inductor.scheduler import SchedulerNode

from ...base import record
from ...base.edit import Edit, Function
from ...base.layouts import overlaps
from .._infra.demo import Demo, ops, rand
from .._lowering.order import guess


def _may_overlap(layout: Any) -> bool:
    return overlaps([*map(guess, layout.size)], [*map(guess, layout.stride)])


def _can_inplace(original: Function, self: Any, read_dep: Any) -> bool:
    if not original(self, read_dep):
        return False
    layouts = (output.node.get_output_spec() for output in self.get_outputs())
    if not any(isinstance(each, ir.FixedLayout) and _may_overlap(each) for each in layouts):
        return True
    node = self.node.get_origin_node() or next(iter(self.node.origins), "a buffer")
    record.note("view.overlap", node, "gets a buffer of its own, because its elements overlap")
    return False


def install(edit: Edit) -> None:
    edit.wrap(SchedulerNode, "can_inplace", _can_inplace)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    sense = ops().sense
    return Demo(lambda x: sense((x @ x.t()).cos().unfold(0, 2, 1)), [(rand(device, 4, 6),)])
