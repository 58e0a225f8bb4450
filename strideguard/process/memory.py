"""Whether a check fits in the memory that is free."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from . import gpu

LARGE = 2**24  # bytes


def _free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        cached = (
            segment["total_size"] - segment["active_size"]
            for segment in torch.cuda.memory_snapshot()
            if segment["device"] == device.index and not any(segment["segment_pool_id"])
        )  # not in the pools of CUDA graphs, which nothing else can use
        return torch.cuda.mem_get_info(device)[0] + sum(cached)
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
    if size <= LARGE or (device.type == "cuda" and 2 * size <= torch.cuda.mem_get_info(device)[0]):
        return
    if 2 * size > _free_bytes(device):
        raise MemoryError(f"{what} needs {size / 2**30:.1f} GiB")


@contextmanager
def given_back() -> Iterator[None]:
    """Returns to the driver what the block has added to the CUDA allocator's cache.

    Others, such as NCCL and other processes, cannot use that.
    """
    before = torch.cuda.memory_reserved() if torch.cuda.is_initialized() else math.inf
    try:
        yield
    finally:
        if before < math.inf and torch.cuda.memory_reserved() > before and not gpu.is_capturing():
            torch.cuda.empty_cache()
