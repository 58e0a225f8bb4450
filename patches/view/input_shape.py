"""After `x.contiguous().unsqueeze_(0)` on an input, Dynamo fails to build its guards.

It breaks the graph where an input's shape changes in place, but not if the input has come back
from an op that had nothing to do. The guards are then made for the new shape. Here they are made
for the one that the input came with.

https://github.com/pytorch/pytorch/issues/198100
"""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import tls

from ...base import record
from ...base.edit import Edit
from ...base.examples import example
from ...base.layouts import is_strided
from .._hooks.dynamo import CAPTURED, Captured
from .._hooks.fakes import FAKE
from .._hooks.op_rules import OpRule
from .._infra.demo import Demo, rand

_BEFORE = "strideguard_before_reshaping"


def _remember(mode: Any, op: Any, args: Any, kwargs: Any) -> Any:
    if is_strided(fake := args[0]):
        vars(fake).setdefault(_BEFORE, (fake.shape, fake.stride(), fake.storage_offset()))
    return NotImplemented


def _restore(graph: Captured) -> None:
    for tracked in tls.current_tx.output.tracked_fakes:
        fake = tracked.fake
        size, stride, offset = getattr(fake, _BEFORE, ((), (), None))
        if offset is not None and example((*size, *stride)) != example(
            (*fake.shape, *fake.stride())
        ):
            with fake.fake_mode, torch.no_grad():
                tracked.fake = fake.as_strided(size, stride, offset)
            record.note("view.input_shape", tracked.source.name, "is guarded on its first shape")


def install(edit: Edit) -> None:
    edit.need(OutputGraph, "tracked_fakes")
    edit.register(
        FAKE, OpRule(lambda op: torch.Tag.inplace_view in getattr(op, "tags", ()), _remember)
    )
    edit.register(CAPTURED, _restore)


SYMPTOM = "crash: list index out of range"


def demo(device: str) -> Demo:
    def fn(x: torch.Tensor) -> tuple[torch.Tensor]:
        return (x.contiguous().unsqueeze_(1) * 2,)

    return Demo(fn, [(rand(device, 3, 5),)], then=lambda y: y)  # a newer torch breaks the graph
