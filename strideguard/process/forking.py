"""Whether this process may fork. Neither CUDA nor autograd's device threads survive that."""

from __future__ import annotations

import enum
import functools
import gc
import os
import sys
import warnings
from collections.abc import Callable

import torch

from . import gpu


def fork() -> int:
    """Forks. The child never collects its parent's garbage.

    That may own files, or threads that the child lacks, as an ended process group does.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
            pid = os.fork()
        if not pid:
            gc.freeze()
        return pid
    finally:
        if was_collecting:
            gc.enable()


class Ending(enum.Enum):
    """Of a call in a fork, as exit statuses that a library does not choose."""

    RETURNS = 113
    RAISES = 114


def ending_of(call: Callable[[], object]) -> Ending | None:
    """Makes the call in a fork. Returns None if it ends the process."""
    if pid := fork():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return next((each for each in Ending if each.value == status), None)
    try:
        call()
        os._exit(Ending.RETURNS.value)
    finally:
        os._exit(Ending.RAISES.value)


def _a_backward() -> None:
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), requires_grad=True, device="cpu").neg().backward()


def stay_able() -> None:
    """Keeps this process able to fork. The first backward starts those threads if it sees a device.

    To a CUDA build of torch a fake tensor mode looks like one, so this goes before any compile.
    """
    if sys.platform == "linux" and not gpu.has_driver():
        _a_backward()


@functools.cache
def can_fork() -> bool:
    """Whether this process may fork.

    It asks the driver for devices, and the answer holds for the life of the process.
    """
    if sys.platform != "linux" or torch.accelerator.is_available():
        return False
    _a_backward()
    return ending_of(_a_backward) is Ending.RETURNS
