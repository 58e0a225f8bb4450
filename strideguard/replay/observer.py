"""Sees each op of a run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Observer(TorchDispatchMode):
    """Calls `on_call(op, args, kwargs)` in place of each op, and lets `torch.cond` through."""

    supports_higher_order_operators = True

    def __init__(self, on_call: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self.on_call = on_call

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **(kwargs or {}))
        if any(hasattr(each, "__tensor_flatten__") for each in types):
            return NotImplemented  # the wrapper goes first, and then its ops on its parts come here
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **(kwargs or {}))  # as DTensor finds the sizes of a result
        return self.on_call(func, args, kwargs or {})
