"""Whether a check fits in the memory that is free."""

from __future__ import annotations

import math
import os

import torch

LARGE = 2**24  # bytes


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
    if size > LARGE and 2 * size > _free_bytes(device):
        raise MemoryError(f"{what} needs {size / 2**30:.1f} GiB")
