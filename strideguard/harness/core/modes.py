"""Variations on an eager run that tell rounding and chance from a fault."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from ...patches._infra.edit import Edit
from .copies import Copier

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)


class Float64(TorchFunctionMode):
    """Runs a program in float64, on widened copies of the tensors that it finds outside."""

    def __init__(self, widen: Copier) -> None:
        super().__init__()
        self.widen = widen

    def _wide(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.dtype in _NARROW:
            return self.widen(value) if value.is_leaf else value.double()
        return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.view and isinstance(args[-1], torch.dtype):
            raise TypeError("a view as another dtype means something else in float64")
        args, kwargs = tree_map(self._wide, (args, kwargs or {}))
        return args[0] if func in _CASTS and args[0].is_floating_point() else func(*args, **kwargs)


def _kept(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input.clone()


@contextmanager
def without_dropout() -> Iterator[None]:
    """A mask is drawn in memory order, so another layout rightly gives another mask."""
    names = [name for name in vars(F) if "dropout" in name and not name.startswith("_")]
    edit = Edit()
    for name in names:
        edit.replace(F, name, _kept)
    with edit:
        yield
