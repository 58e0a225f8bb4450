"""Runs Inductor's Triton kernels, and users' own, in Triton's interpreter on CPU tensors.

TRITON_INTERPRET would not do: with it, `@triton.jit` gives an object that Dynamo does not know.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import triton

from ..base.edit import Edit
from . import bfloat16, device, execute, float8, inductor, memory

_state = threading.local()


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Has Inductor generate Triton for the CPU, pad as on a GPU, and interpret, within the
    block.
    """
    if getattr(_state, "is_on", False):
        yield
        return
    edit = Edit()
    # Each wraps those before it, so `memory` sees pointers as they were made.
    for part in (inductor, execute, float8, bfloat16, memory):
        part.install(edit)
    edit.wrap(triton.compiler.compiler, "make_backend", lambda make, target: make(device.TARGET))
    _state.is_on = True
    try:
        with edit, device.driver(), inductor.configured():
            yield
    finally:
        _state.is_on = False
