"""What an op's schema says that it writes and returns, against what a call did."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..process import torch_errors
from ..tensors.storage import memory_of, same_bytes, storage_id
from ..tensors.trees import named_tensors


class Breach(NamedTuple):
    kind: str
    message: str
    argument: str | None
    fix: str


def has_backward(op: Any) -> bool:
    if definition := torch._library.custom_ops.OPDEFS.get(op.name()):
        return definition._backward_fn is not None
    keys = ("Autograd", "AutogradCPU", "AutogradCUDA", "CompositeImplicitAutograd")
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key) for key in keys)


def stray_writes(
    inputs: dict[str, Tensor], before: dict[str, Tensor], written: set[str]
) -> Iterator[Breach]:
    """Yields the writes that the schema lacks.

    `before` has each input's memory as it was before the call.
    """
    for name, tensor in inputs.items():
        after = memory_of(tensor)
        if len(after) != len(before[name]) or same_bytes(after, before[name]):
            continue
        writers = [
            inputs[other] for other in written if storage_id(inputs[other]) == storage_id(tensor)
        ]
        if not writers:
            message = f"it writes to {name}, and its schema does not say so"
            yield Breach("mutation", message, name, "list it in mutates_args, or write to a copy")
        elif name in written:
            changed = after != before[name]
            for writer in writers:
                size, width = (*writer.shape, writer.itemsize), writer.itemsize
                stride = (*(step * width for step in writer.stride()), 1)
                changed.as_strided(size, stride, writer.storage_offset() * width).fill_(False)
            if changed.any():
                message = f"it writes between the elements of {name}"
                yield Breach("mutation", message, name, "write by its strides")


def hidden_aliases(op: Any, inputs: dict[str, Tensor], results: Any) -> Iterator[Breach]:
    if any(result.alias_info for result in op._schema.returns):
        return
    owners = {storage_id(tensor): name for name, tensor in inputs.items()}
    for name, tensor in named_tensors(results, "result"):
        if tensor.numel() and (owner := owners.setdefault(storage_id(tensor), name)) != name:
            message = f"{name} shares memory with {owner}, and its schema does not say so"
            yield Breach("aliasing", message, owner, "return a clone")


def breach_in(error: BaseException) -> Breach | None:
    """Returns the breach that an error stands for.

    `custom_op` looks for aliases itself. Its error is no refusal by the kernel.
    """
    if torch_errors.is_undeclared_alias(error):
        message = "a result shares memory with an argument, and its schema does not say so"
        return Breach("aliasing", message, None, "return a clone")
    return None
