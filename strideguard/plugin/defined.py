"""What a known-failures file can name in this process."""

from __future__ import annotations

import gc
import sys
import types

import torch

from ..triton.launches import JIT


def names() -> list[str]:
    """Returns the names of the ops, the kernels and all kinds of functions, as faults have them."""
    ops = (name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names())
    found = [name if name.count(".") > 1 else f"{name}.default" for name in ops]
    kernel = getattr(sys.modules.get(JIT), "JITFunction", torch.autograd.function.FunctionMeta)
    kinds = torch.autograd.function.FunctionMeta, kernel, types.FunctionType
    named = (each for each in gc.get_objects() if issubclass(type(each), kinds))
    return found + [
        getattr(each, key, "") for each in named for key in ("__name__", "__qualname__")
    ]
