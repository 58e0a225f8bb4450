"""Lets extension modules that are linked against the CUDA driver be imported where there is none.

Each function of the stub answers that there is no device.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import subprocess
import tempfile
from pathlib import Path

import triton

from ..process.errors import discarding_errors

_NAME = "libcuda.so.1"
_HEADER = Path(triton.__file__).parent / "backends/nvidia/include/cuda.h"
_NO_DEVICE = 100  # a CUresult


def _source() -> str:
    names = sorted(set(re.findall(r"\bcu[A-Z]\w+", _HEADER.read_text())))
    aliases = (f'int {name}(void) __attribute__((alias("stub")));' for name in names)
    return "\n".join([f"static int stub(void) {{ return {_NO_DEVICE}; }}", *aliases])


def load() -> None:
    """Loads the driver, or else a stub under its name. Either stays for the life of the process."""
    with contextlib.suppress(OSError):
        ctypes.CDLL(_NAME)
        return
    with discarding_errors(f"building a stub of {_NAME}"), tempfile.TemporaryDirectory() as folder:
        library = os.path.join(folder, _NAME)
        flags = "-shared", "-fPIC", f"-Wl,-soname,{_NAME}", "-x", "c", "-", "-o", library
        command = os.environ.get("CC", "cc"), *flags
        subprocess.run(command, input=_source(), text=True, check=True, capture_output=True)
        ctypes.CDLL(library)
