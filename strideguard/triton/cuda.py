"""A GPU for code that was written for one: `torch.cuda`, autocast, and ops' kernels for it."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch

from ..base.edit import Function
from ..process.errors import Unchecked
from . import discovery, libcuda, overrides, placement, queries
from .callers import for_users, put
from .device import CAPABILITY, PROPERTIES
from .generator import Generators
from .interpreter import interpreting
from .placement import is_cuda, on_cpu

_NOTHING = """synchronize empty_cache set_device set_stream init ipc_collect reset_peak_memory_stats
reset_max_memory_allocated reset_accumulated_memory_stats""".split()  # noqa: SIM905
_ZERO = """current_device memory_allocated max_memory_allocated memory_reserved
max_memory_reserved""".split()  # noqa: SIM905
_ANSWERS = {
    **dict.fromkeys(_NOTHING),
    **dict.fromkeys(_ZERO, 0),
    "get_device_capability": CAPABILITY,
    "get_device_name": PROPERTIES.name,
    "get_device_properties": PROPERTIES,
    "get_arch_list": ["sm_{}{}".format(*CAPABILITY)],
    "mem_get_info": (PROPERTIES.total_memory, PROPERTIES.total_memory),
    "is_bf16_supported": True,
    "is_tf32_supported": True,
    "is_current_stream_capturing": False,
}
_FOR_USERS = {"is_available": True, "is_initialized": True, "device_count": 1}
_OF_ACCELERATOR = {
    "is_available": True,
    "device_count": 1,
    "current_accelerator": torch.device("cuda"),
    "current_device_index": 0,
    "set_device_index": None,
    "get_memory_info": _ANSWERS["mem_get_info"],
}


def _always(answer: Any) -> Function:
    return lambda *args, **kwargs: answer


class _Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.record()

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: _Event) -> float:
        return 1000 * (end._time - self._time)

    wait = synchronize = _always(None)
    query = _always(True)


class _Stream(nullcontext[None]):
    """All work is done at once."""

    cuda_stream, device = 0, torch.device("cpu")
    wait_stream = wait_event = synchronize = _always(None)
    query = _always(True)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def record_event(self, event: _Event | None = None) -> _Event:
        (event := event or _Event()).record()
        return event


def _needs_a_gpu(*args: Any, **kwargs: Any) -> None:
    raise Unchecked("it needs more of CUDA than is emulated")


def _functions(stack: ExitStack) -> None:
    stream = _Stream()
    answers = {**_ANSWERS, "current_stream": stream, "default_stream": stream}
    for name, answer in answers.items():
        put(stack, torch.cuda, name, _always(answer))
    of_accelerator = {**answers, **_OF_ACCELERATOR, "device_index": stream}
    for owner, table in ((torch.cuda, _FOR_USERS), (torch.accelerator, of_accelerator)):
        for name in table.keys() & vars(owner):
            for_users(stack, owner, name, _always(table[name]))
    for name in ("device", "device_of", "stream", "Stream"):
        put(stack, torch.cuda, name, _Stream)
    for owner in (torch, torch.cuda):
        put(stack, owner, "Event", _Event)
    put(stack, torch.cuda, "_lazy_init", _needs_a_gpu)
    put(stack, torch.cuda, "CUDAGraph", type("CUDAGraph", (), {"__init__": _needs_a_gpu}))
    # One generator serves both devices.
    generator = torch.default_generator
    put(stack, torch.cuda, "default_generators", Generators())
    for name in ("manual_seed", "manual_seed_all"):
        for_users(stack, torch.cuda, name, lambda seed: generator.manual_seed(int(seed)) and None)
    for_users(stack, torch.cuda, "initial_seed", generator.initial_seed)
    for_users(stack, torch.cuda, "get_rng_state", lambda device=0: generator.get_state())
    for_users(stack, torch.cuda, "get_rng_state_all", lambda: [generator.get_state()])
    for_users(
        stack, torch.cuda, "set_rng_state", lambda state, device=0: torch.set_rng_state(state)
    )
    for_users(stack, torch.cuda, "set_rng_state_all", lambda states: torch.set_rng_state(*states))


def _autocast(stack: ExitStack) -> None:
    make = torch.autocast.__init__

    @functools.wraps(make)
    def made(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        dtype = dtype or (torch.float16 if is_cuda(device_type) else None)
        make(self, on_cpu(device_type), dtype, *args, **kwargs)

    def for_the_cpu(decorator: Function) -> Function:
        def decorate(*args: Any, device_type: str, **kwargs: Any) -> Any:
            return decorator(*args, device_type=on_cpu(device_type), **kwargs)

        return functools.wraps(decorator)(decorate)

    put(stack, torch.autocast, "__init__", made)
    for name in ("custom_fwd", "custom_bwd"):
        put(stack, torch.amp, name, for_the_cpu(getattr(torch.amp, name)))
    is_on, dtype_of = torch.is_autocast_enabled, torch.get_autocast_dtype
    for_users(
        stack, torch, "is_autocast_enabled", lambda device_type="cuda": is_on(on_cpu(device_type))
    )
    for_users(stack, torch, "get_autocast_dtype", lambda device_type: dtype_of(on_cpu(device_type)))
    for_users(stack, torch, "get_autocast_gpu_dtype", lambda: dtype_of("cpu"))


@contextmanager
def emulating() -> Iterator[None]:
    """Pretends, within the block, that there is one GPU.

    A real one is hidden, if CUDA has not started.
    """
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""))
        libcuda.load()
        stack.enter_context(interpreting())
        for install in (
            placement.install,
            _functions,
            _autocast,
            overrides.install,
            queries.install,
            discovery.install,
        ):
            install(stack)
        yield
