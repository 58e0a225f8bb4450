"""What keeps a check from running: unusual tensors, or a missing package."""

from __future__ import annotations

import gc
from importlib.util import find_spec
from typing import Any

import torch

from ..process.memory import LARGE
from .storage import storage_bytes
from .subclasses import named_parts, parts
from .trees import named_tensors


def unusual(name: str, tensor: torch.Tensor) -> str | None:
    """Returns why the tensor cannot be copied or compared, if so."""
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        return f"{name} is a {kind} tensor, which has no strides"
    wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    if tensor.is_meta or tensor.is_quantized or wrapper:
        return f"{name} is a meta, quantized or wrapper tensor, which has no plain data"
    return None


def unusual_part(name: str, tensor: torch.Tensor) -> str | None:
    """Returns what `unusual` does, but takes a wrapper for its parts."""
    return next(filter(None, (unusual(*part) for part in named_parts(tensor, name))), None)


def obstacle(calls: list[Any], interpret: bool = False, wrappers: bool = False) -> str | None:
    """Returns why these calls cannot be checked, if so, by a check that takes `wrappers` or not."""
    named = [
        pair
        for args, kwargs in calls
        for pair in (*named_tensors(args, "args"), *named_tensors(kwargs, "kwargs"))
    ]
    if not named:
        return "there is no tensor among the arguments"
    for name, tensor in named:
        if problem := (unusual_part if wrappers else unusual)(name, tensor):
            return problem
        if interpret and tensor.device.type != "cpu":
            return f"Triton's interpreter is for CPU tensors, and {name} is on {tensor.device}"
    return cannot_interpret() if interpret else None


def cannot_interpret() -> str | None:
    missing = [name for name in ("triton", "numpy") if not find_spec(name)]
    return f"interpreting needs a package that is not installed: {missing[0]}" if missing else None


def release(calls: Any) -> None:
    """Free the copies of large inputs that the compiler's reference cycles still hold."""
    if sum(storage_bytes(tensor) for tensor in parts(calls)) > LARGE:
        gc.collect()
