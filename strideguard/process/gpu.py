"""What a check has to mind on a GPU: late errors, TF32, and the program's CUDA graphs."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..base.edit import Edit, Function
from .errors import Unchecked

TRITON_DOT = "tl.dot"  # which rounds float32 to TF32 whatever torch's flags say
# A first import in backward loses its thread-local state, after which torch 2.11 segfaults.
_TREES = "torch._inductor.cudagraph_trees"
_ALIGNMENT = 16  # bytes
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")
_PRODUCTS = r"mm_?$|matmul|linear|einsum|attention|tensordot|multi_dot|inner|cdist|matrix_|_fwd$"


def has_driver() -> bool:
    """Looks for a GPU's driver without asking it, which would fix the visible devices and spoil
    every later fork.
    """
    return any(map(os.path.exists, _DRIVER_FILES))


def synchronise() -> None:
    """Waits for the GPU, since a bad access is raised only by a later call."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def has_tf32(devices: Iterable[torch.device]) -> bool:
    return any(device.type == "cuda" for device in devices)


def may_use_tf32(devices: Iterable[torch.device], names: Collection[str]) -> bool:
    """Whether ops or functions with these names may round to TF32.

    Under inference_mode, none is split.
    """
    if not has_tf32(devices):
        return False
    uses = {
        "conv(?!ert)": torch.backends.cudnn.conv,
        "rnn|lstm|gru": torch.backends.cudnn.rnn,
        _PRODUCTS: torch.backends.cuda.matmul,
    }
    on = [pattern for pattern, backend in uses.items() if backend.fp32_precision == "tf32"]
    return TRITON_DOT in names or any(re.search(each, name) for each in on for name in names)


@contextmanager
def own_cuda_graphs() -> Iterator[None]:
    """Keeps the block's CUDA graphs apart from the program's, whose results a new step frees."""
    from torch._inductor import cudagraph_trees as trees

    key, step = "tree_manager_containers", trees.MarkStepBox.mark_step_counter
    programs, own = vars(trees.local).get(key), {}  # type: ignore[var-annotated]
    setattr(trees.local, key, own)
    try:
        yield
    finally:
        delattr(trees.local, key)
        if programs is not None:
            setattr(trees.local, key, programs)
        trees.MarkStepBox.mark_step_counter = step
        for manager in filter(None, (container.tree_manager for container in own.values())):
            manager.shutdown()


@contextmanager
def without_cuda_graphs(given: Iterable[torch.Tensor]) -> Iterator[None]:
    """Has compiled code on this thread launch its kernels itself, as for an uncaptured size.

    Nothing then aligns the `given` tensors for them, so with a misaligned one it raises Unchecked.
    """
    edit, thread = Edit(), threading.get_ident()
    is_aligned = not any(t.storage_offset() * t.itemsize % _ALIGNMENT for t in given)

    def is_captured(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return original(*args, **kwargs)
        if not is_aligned:
            raise Unchecked("an input is misaligned")
        return False

    if trees := sys.modules.get(_TREES):
        edit.wrap(trees, "is_cudagraph_capture_sizes", is_captured)
    with edit:
        yield


def is_capturing() -> bool:
    """Whether this thread's work goes into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def has_cuda_graphs(device: torch.device) -> bool:
    """Whether a tensor there may be the result of one, which has to be freed when it expects."""
    trees = sys.modules.get(_TREES)
    return device.type == "cuda" and bool(trees and trees.get_manager(device.index, False))
