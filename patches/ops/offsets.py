"""A custom op or Triton kernel gets eager's strides, but not eager's storage offset.

Inductor computes just the slice that the op reads, at the start of a new buffer. It also takes
`n` and `Max(1, n)` for different strides, and copies a tensor that is right already.

Related: https://github.com/pytorch/pytorch/pull/148367
"""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V

from ...base import record
from ...base.edit import Edit, Function
from ...base.layouts import is_strided
from .._infra.demo import Demo, ops, rand
from .._lowering.force import (
    expr,
    force,
    has_old_names,
    has_strides,
    is_in_memory,
    need_forcing,
    placed,
)


def _offset(x: ir.TensorBox) -> Any:
    """The storage offset that `x` will have at run time, or None if that is the caller's."""
    storage, layout = ir.as_storage_and_layout(x)
    buffer = storage.data
    own = isinstance(buffer, (ir.ComputedBuffer, ir.ExternKernelOut, ir.ConcatKernel))
    return layout.offset if own else None


def _constrain(original: Function, arg: Any, fake_arg: Any) -> Any:
    if not (isinstance(arg, ir.TensorBox) and is_strided(fake_arg)):
        return original(arg, fake_arg)
    stored = is_in_memory(arg)
    if has_old_names(fake_arg.stride()):
        result = force(arg, fake_arg.stride())
    else:
        result = arg if has_strides(arg, fake_arg.stride()) else original(arg, fake_arg)
    wanted, sizevars = expr(fake_arg.storage_offset()), V.graph.sizevars
    have = _offset(result) if ir.is_storage_and_layout(result) else 0
    if have is None or sizevars.statically_known_equals(have, wanted) or 0 in arg.get_size():
        return result
    node = V.graph.current_node
    op = node.args[1] if node.target is torch.ops.higher_order.with_effects else node
    record.note("ops.offsets", op, "is handed eager's storage offset", stored, node)
    return placed(arg, fake_arg.stride(), wanted)


def install(edit: Edit) -> None:
    need_forcing(edit)
    edit.need(ir, "ComputedBuffer", "ExternKernelOut", "ConcatKernel")
    edit.wrap(lowering, "constrain_to_fake_tensor", _constrain)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    sense = ops().sense
    return Demo(lambda x: sense((x * 2)[1:, 2:]), [(rand(device, 4, 6),)])
