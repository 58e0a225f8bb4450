"""What an op's schema says that it writes and returns, against what a call did."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .trees import named_tensors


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


def memory_of(tensor: Tensor) -> Tensor:
    """The bytes of its whole storage."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def same_bytes(one: Tensor, other: Tensor) -> bool:
    """Of two results of `memory_of`, or clones. Whole words compare several times as fast."""
    # Memory from another library may start at any address, and a GPU reads only aligned words.
    is_in_words = all(n % 8 == 0 for n in (len(one), one.data_ptr(), other.data_ptr()))
    if len(one) == len(other) > 0 and is_in_words:
        one, other = one.view(torch.int64), other.view(torch.int64)
    return torch.equal(one, other)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def stray_writes(
    inputs: dict[str, Tensor], before: dict[str, Tensor], written: set[str]
) -> Iterator[Breach]:
    """`before` has each input's memory as it was before the call."""
    for name, tensor in inputs.items():
        after = memory_of(tensor)
        if len(after) != len(before[name]) or same_bytes(after, before[name]):
            continue
        writers = [
            inputs[other] for other in written if _storage(inputs[other]) == _storage(tensor)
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
    owners = {_storage(tensor): name for name, tensor in inputs.items()}
    for name, tensor in named_tensors(results, "result"):
        if tensor.numel() and (owner := owners.setdefault(_storage(tensor), name)) != name:
            message = f"{name} shares memory with {owner}, and its schema does not say so"
            yield Breach("aliasing", message, owner, "return a clone")


def breach_in(error: BaseException) -> Breach | None:
    """`custom_op` looks for aliases itself. Its error is no refusal by the kernel."""
    if re.search("must not also be an input|may not alias any inputs", str(error)):
        message = "a result shares memory with an argument, and its schema does not say so"
        return Breach("aliasing", message, None, "return a clone")
    return None
