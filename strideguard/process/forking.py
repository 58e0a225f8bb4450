"""Whether this process may fork. Neither CUDA nor autograd's device threads survive that."""

from __future__ import annotations

import functools
import gc
import os
import sys
import warnings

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
    if pid := fork():
        return os.waitpid(pid, 0)[1] == 0
    try:
        _a_backward()
        os._exit(0)
    finally:
        os._exit(1)
