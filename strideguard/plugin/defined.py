"""What a known-failures file can name in this process."""

from __future__ import annotations

import gc
import sys

import torch

from ..triton.launches import JIT


def names() -> list[str]:
    """Returns the names of the ops, autograd functions and Triton kernels, as faults have them."""
    ops = (name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names())
    found = [name if name.count(".") > 1 else f"{name}.default" for name in ops]
    kernel = getattr(sys.modules.get(JIT), "JITFunction", torch.autograd.function.FunctionMeta)
    kinds = torch.autograd.function.FunctionMeta, kernel
    named = (each for each in gc.get_objects() if issubclass(type(each), kinds))
    return found + [getattr(each, "__name__", "") for each in named]
