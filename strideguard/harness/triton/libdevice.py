"""CUDA's maths library for the interpreter, in which its functions return nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.interpreter import TensorHandle

from ...patches._infra.edit import Edit

_SAME_NAME = """acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc erfinv exp
exp2 expm1 floor fmod hypot isinf isnan lgamma log log10 log1p log2 nextafter pow rsqrt signbit sin
sinh sqrt tan tanh trunc""".split()  # noqa: SIM905
_FUNCTIONS = {
    **{name: getattr(torch, name) for name in _SAME_NAME},
    "nearbyint": torch.round,
    "rint": torch.round,
    "sqrt_rn": torch.sqrt,
    "div_rn": torch.div,
    "fma": lambda a, b, c: a * b + c,
}


def _call(function: Callable[..., torch.Tensor], *args: Any, **_: Any) -> Any:
    tensors = [arg for arg in args if isinstance(arg, tl.tensor)]
    data = [
        arg.handle.data if isinstance(arg, tl.tensor) else getattr(arg, "value", arg)
        for arg in args
    ]
    result = function(*(torch.from_numpy(np.array(values)) for values in data)).numpy()
    dtype = tl.int1 if result.dtype == bool else tensors[0].dtype
    if result.dtype != bool:
        result = result.astype(tensors[0].handle.data.dtype)
    is_block = any(tensor.type.is_block() for tensor in tensors)
    return tl.tensor(
        TensorHandle(result, dtype), tl.block_type(dtype, list(result.shape)) if is_block else dtype
    )


def provide(edit: Edit) -> None:
    for name, function in _FUNCTIONS.items():
        edit.replace(libdevice, name, functools.partial(_call, function))
