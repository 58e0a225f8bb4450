"""CUDA's maths library for the interpreter, in which its functions return nothing."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime.interpreter import TensorHandle, _get_np_dtype

_SAME_NAME = """abs acos acosh add asin asinh atan atan2 atanh ceil copysign cos cosh div erf erfc
erfinv exp exp2 expm1 floor fmod hypot isinf isnan ldexp lgamma log log10 log1p log2 mul nextafter
pow rsqrt signbit sin sinh sqrt sub tan tanh trunc""".split()  # noqa: SIM905


def _round(x: torch.Tensor) -> torch.Tensor:
    """Halves go away from zero."""
    return torch.where(x.frac().abs() == 0.5, x + x.frac(), x.round())


_FUNCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME},
    **dict.fromkeys(["nearbyint", "rint"], torch.round),
    **dict.fromkeys(["finitef", "isfinited"], torch.isfinite),
    "round": _round,
    "llround": lambda x: _round(x).long(),
    "llrint": lambda x: x.round().long(),
    "float2int": lambda x: x.round().int(),
    "float_as_int": lambda x: x.view(torch.int32),
    "int_as_float": lambda x: x.view(torch.float32),
    "divide": torch.div,
    "rcp": torch.reciprocal,
    "exp10": lambda x: 10**x,
    "cbrt": lambda x: x.abs().pow(1 / 3).copysign(x),
    "saturatef": lambda x: x.nan_to_num(0).clamp(0, 1),
    "fma": lambda a, b, c: (a.double() * b + c).to(c.dtype),
    "erfcx": torch.special.erfcx,
    "normcdf": torch.special.ndtr,
    "normcdfinv": torch.special.ndtri,
}
_TYPES = {"bool": tl.int1, "int32": tl.int32, "int64": tl.int64, "float32": tl.float32}


def _call(name: str, *args: Any, **_: Any) -> Any:
    plain = name.removeprefix("fast_").removesuffix("f") if name.startswith("fast_") else name
    if (function := _FUNCTIONS.get(plain.removesuffix("_rn"))) is None:
        raise NotImplementedError(f"libdevice.{name} is not interpreted")
    values = [a.handle.data if isinstance(a, tl.tensor) else getattr(a, "value", a) for a in args]
    result = function(*(torch.from_numpy(np.array(each)) for each in values)).numpy()
    tensors = [arg for arg in args if isinstance(arg, tl.tensor)]
    dtype = tensors[0].dtype if tensors else tl.float32
    if result.dtype.kind != _get_np_dtype(dtype).kind:
        dtype = _TYPES.get(result.dtype.name, tl.float32)
    handle = TensorHandle(np.atleast_1d(result.astype(_get_np_dtype(dtype))), dtype)
    is_block = any(tensor.type.is_block() for tensor in tensors)
    return tl.tensor(handle, tl.block_type(dtype, list(result.shape)) if is_block else dtype)


def functions() -> Iterator[tuple[Any, str, Any]]:
    """Returns each module and name, with what is to stand there."""
    for module in (libdevice, cuda_libdevice):
        for name, value in vars(module).items():
            if inspect.isfunction(value) and not name.startswith("_"):
                yield module, name, functools.partial(_call, name)
