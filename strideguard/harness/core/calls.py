"""The arguments of one call."""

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
