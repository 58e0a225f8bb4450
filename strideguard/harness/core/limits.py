"""What keeps a check from running: unusual tensors, a missing package, a lack of memory."""

from __future__ import annotations

import gc
import math
import os
import re
from importlib.util import find_spec
from typing import Any

import torch

from .trees import named_tensors, tensors

_LARGE = 2**24  # bytes
# The CPU's allocator; the CUDA driver, also through Triton; cuBLAS, cuDNN and their kin.
_NO_MEMORY = re.compile("allocate memory|out of memory|_ALLOC(ATION)?_FAILED")


def unusual(name: str, tensor: torch.Tensor) -> str | None:
    """Why the tensor cannot be copied or compared, if so."""
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        return f"{name} is a {kind} tensor, which has no strides"
    wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    if tensor.is_meta or tensor.is_quantized or wrapper:
        return f"{name} is a meta, quantized or wrapper tensor, which has no plain data"
    return None


def obstacle(calls: list[Any], interpret: bool = False) -> str | None:
    """Why these calls cannot be checked, if so."""
    named = [
        pair
        for args, kwargs in calls
        for pair in (*named_tensors(args, "args"), *named_tensors(kwargs, "kwargs"))
    ]
    if not named:
        return "there is no tensor among the arguments"
    for name, tensor in named:
        if problem := unusual(name, tensor):
            return problem
        if interpret and tensor.device.type != "cpu":
            return f"Triton's interpreter is for CPU tensors, and {name} is on {tensor.device}"
    return cannot_interpret() if interpret else None


def cannot_interpret() -> str | None:
    missing = [name for name in ("triton", "numpy") if not find_spec(name)]
    return f"interpreting needs a package that is not installed: {missing[0]}" if missing else None


def _free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu":
        return math.inf
    try:
        with open("/proc/meminfo") as lines:
            return next(int(x.split()[1]) for x in lines if x.startswith("MemAvailable")) * 1024
    except (OSError, StopIteration):
        return (
            os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            if os.name == "posix"
            else math.inf
        )


def need_room(size: int, device: torch.device, what: str) -> None:
    """Raise MemoryError unless so many bytes fit twice."""
    if size > _LARGE and 2 * size > _free_bytes(device):
        raise MemoryError(f"{what} needs {size / 2**30:.1f} GiB")


def is_out_of_memory(error: BaseException) -> bool:
    kinds = (MemoryError, torch.OutOfMemoryError)
    return isinstance(error, kinds) or bool(_NO_MEMORY.search(str(error)))


def release(calls: Any) -> None:
    """Free the copies of large inputs that the compiler's reference cycles still hold."""
    if sum(tensor.untyped_storage().nbytes() for tensor in tensors(calls)) > _LARGE:
        gc.collect()


def is_capturing() -> bool:
    """Whether this thread's work goes into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
