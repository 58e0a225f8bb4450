"""The arguments of one call, and the overload that they select."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .trees import named_tensors

Call = tuple[tuple[Any, ...], dict[str, Any]]


def as_call(args: Any, kwargs: Mapping[str, Any] | None) -> Call:
    if isinstance(args, torch.Tensor):
        args = (args,)
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple of arguments, not {type(args).__name__}")
    return tuple(args), dict(kwargs or {})


def named_inputs(call: Call) -> list[tuple[str, Tensor]]:
    return [*named_tensors(call[0], "args"), *named_tensors(call[1], "kwargs")]


def overload_of(op: Any, call: Call) -> Any:
    """Returns the overload that the call goes to, or the function itself if it is no operator."""
    if isinstance(op, torch.library.CustomOpDef):
        return op._opoverload
    if isinstance(op, torch._ops.OpOverloadPacket):
        names = op.overloads()
        if len(names) > 1:
            names = [torch._C._jit_resolve_packet(op._qualified_op_name, *call[0], **call[1])]
        return getattr(op, names[0])
    if not callable(op):
        raise TypeError(f"op must be an operator or a function, not {type(op).__name__}")
    return op
