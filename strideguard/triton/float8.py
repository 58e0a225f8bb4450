"""Conversions to float8 as a GPU makes them: to nearest even, and no further than the limit.

Triton's interpreter rounds halves up, and loses the carry into the exponent.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from triton.runtime import interpreter

from ..base.edit import Edit, Function

_TYPES = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}


def _convert(original: Function, data: Any, source: Any, target: Any, rounding: Any, /) -> Any:
    if source.name in _TYPES and not target.is_fp8():
        codes = torch.from_numpy(np.array(data).view(np.uint8)).view(_TYPES[source.name])
        return codes.float().numpy().astype(interpreter._get_np_dtype(target))
    is_to_nearest = rounding != interpreter._ir.ROUNDING_MODE.RTZ
    if target.name in _TYPES and not source.is_fp8() and is_to_nearest:
        most = torch.finfo(dtype := _TYPES[target.name]).max
        values = torch.from_numpy(np.asarray(data, np.float32).clip(-most, most))
        return values.to(dtype).view(torch.uint8).numpy()
    return original(data, source, target, rounding)


def install(edit: Edit) -> None:
    edit.wrap(interpreter, "_convert_float", _convert)
