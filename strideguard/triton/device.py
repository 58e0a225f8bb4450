"""The GPU that is pretended, and Triton's driver for it."""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

# On a later one, libraries choose kernels that are not written in Triton. It has few processors,
# since libraries launch a program for each.
PROPERTIES = types.SimpleNamespace(
    name="NVIDIA A100 (emulated)",
    major=8,
    minor=0,
    total_memory=16 * 2**30,
    multi_processor_count=4,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=166912,
    shared_memory_per_multiprocessor=167936,
    L2_cache_size=40 * 2**20,
    warp_size=32,
    is_integrated=0,
    is_multi_gpu_board=0,
    gcnArchName="NVIDIA A100 (emulated)",
)
CAPABILITY = PROPERTIES.major, PROPERTIES.minor
TARGET = GPUTarget("cuda", 10 * PROPERTIES.major + PROPERTIES.minor, PROPERTIES.warp_size)
_FOR_TRITON = {
    "max_shared_mem": PROPERTIES.shared_memory_per_block_optin,
    "max_num_regs": PROPERTIES.regs_per_multiprocessor,
    "multiprocessor_count": PROPERTIES.multi_processor_count,
    "warpSize": PROPERTIES.warp_size,
}


def _benchmarker(run: Callable[[], object], quantiles: Any = None, **_: Any) -> Any:
    """Runs nothing, and finds all configs equally fast, so a tuner takes its first."""
    return [1.0] * len(quantiles) if quantiles else 1.0


_DRIVER = types.SimpleNamespace(
    get_current_target=lambda: TARGET,
    get_benchmarker=lambda: _benchmarker,
    get_empty_cache_for_benchmark=lambda: None,
    clear_cache=lambda cache: None,
    get_current_device=lambda: 0,
    set_current_device=lambda device: None,
    get_current_stream=lambda device=None: 0,
    get_device_capability=lambda device=None: CAPABILITY,
    get_active_torch_device=lambda: torch.device("cpu"),
    get_device_interface=lambda: torch.cuda,
    utils=types.SimpleNamespace(get_device_properties=lambda device: dict(_FOR_TRITON)),
)


@contextlib.contextmanager
def driver() -> Iterator[None]:
    drivers = triton.runtime.driver
    before = drivers._active
    drivers.set_active(_DRIVER)
    try:
        yield
    finally:
        drivers.set_active(before)
