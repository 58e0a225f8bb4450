"""A write through `as_strided` is lost where it leaves an input's own elements.

The trace carries an update back to the caller by a copy into the input's elements. Here such a
write is made in the caller's memory, between compiled parts. An exported program cannot say that,
and is refused.
"""

from __future__ import annotations

from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from ...base import record
from ...base.edit import Edit
from ...base.layouts import window_of
from ...base.overlap import lies_within
from .._analysis.traits import Trait, has
from .._analysis.updates import base_of, steps_to, value_of
from .._hooks.dynamo import CAPTURED, Captured, is_written, written_by
from .._hooks.functionalize import BEFORE, Call
from .._hooks.op_rules import OpRule, writes
from .._infra.demo import Demo, rand
from ._parts import update_in_order
from ._sharing import storage_of
from ._windows import stays_in, windows_on_inputs

_IS_INPUT = "_strideguard_is_input"


def _find(graph: Captured) -> None:
    windows = [pair for pair in windows_on_inputs(graph) if is_written(pair[1])]
    written = (
        [fake for node in graph.gm.graph.nodes for fake in written_by(node)] if windows else []
    )
    left = [
        given
        for view, given in windows
        if not stays_in(view, given)
        and not all(stays_in(x, given) for x in written if storage_of(x) == storage_of(given))
    ]
    if left:
        why = "an as_strided view writes outside the elements of an input"
        update_in_order(graph.gm, left, "alias.outer_write", why)


def _refuse(call: Call) -> None:
    """What is traced without Dynamo has not been through `_find`."""
    for tensor in call.updated if (mode := get_proxy_mode()) else ():
        base = base_of(tensor)
        if not hasattr(base, _IS_INPUT):
            slot = get_proxy_slot(value_of(base), mode.tracer, None)
            setattr(base, _IS_INPUT, slot is not None and slot.proxy.node.op == "placeholder")
        by_strides = any(has(step.op, Trait.ADDRESSES_STORAGE) for step in steps_to(tensor))
        if (
            by_strides
            and getattr(base, _IS_INPUT)
            and not lies_within(window_of(tensor), window_of(base))
        ):
            raise RuntimeError(
                f"strideguard: {record.line_of()}: this writes through as_strided outside the "
                "elements of an input, and a traced program can hand back only those. Pass the "
                "whole buffer, and take the slice inside the program."
            )


def install(edit: Edit) -> None:
    edit.register(BEFORE, OpRule(writes, _refuse))
    edit.register(CAPTURED, _find)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> tuple[Tensor, Tensor]:
        x.as_strided((8,), (1,)).mul_(2)
        return x.add_(1) + 1, x

    def caller(result: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        return result, x.as_strided((8,), (1,)).clone()

    return Demo(fn, [(rand(device, 8)[:6],)], then=caller)
