"""An eager run in a wider type, which reaches the tensors from outside too."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from ..tensors.copies import Copier
from ..tensors.perturb import PRODUCT, perturb_product

_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)


class Widened(TorchFunctionMode):
    """Runs a program in the copier's wider type, on copies of the tensors that it finds outside.

    If the variation is `fused`, autocast stays on, and narrows the operands of products again.
    """

    def __init__(self, copier: Copier) -> None:
        super().__init__()
        self.copier, self.dtype = copier, copier.vary.widen or torch.float64

    def _is_narrow(self, dtype: torch.dtype) -> bool:
        return self.copier.vary.dtype_for(dtype) != dtype and dtype.itemsize > 1  # float8 is meant

    def stand_in(self, tensor: Tensor) -> Tensor:
        """Returns what the program has used in place of this tensor from outside."""
        return self.copier(tensor) if self._is_narrow(tensor.dtype) else tensor

    def _wide(self, value: Any) -> Any:
        if isinstance(value, Tensor) and self._is_narrow(value.dtype):
            return self.copier(value) if value.is_leaf else value.to(self.dtype)
        return self.dtype if isinstance(value, torch.dtype) and self._is_narrow(value) else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.view and isinstance(args[-1], torch.dtype):
            raise TypeError("a view as another dtype means something else in a wider type")
        if "autocast" in (name := getattr(func, "__name__", "")):
            return func(*args, **kwargs or {})
        args, kwargs = tree_map(self._wide, (args, kwargs or {}))
        if func in _CASTS and args[0].is_floating_point():
            return args[0]
        if self.copier.vary.fused:
            result = func(*args, **kwargs)
            if PRODUCT.fullmatch(name):
                perturb_product(self.copier.vary.seed, result, args, kwargs)
            return result
        if any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
            with torch._C._DisableAutocast():
                return func(*args, **kwargs)
        return func(*args, **kwargs)
