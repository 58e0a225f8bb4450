"""Answers the ways in which libraries look for a GPU past torch: NVML and `nvidia-smi`."""

from __future__ import annotations

import ctypes
import os
import sys
import tempfile
import types
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from .callers import is_users, put
from .device import CAPABILITY, PROPERTIES

_CUDA, _DRIVER = "12.8", "570.00"
_UUID = "GPU-00000000-0000-0000-0000-000000000000"
_NOT_SUPPORTED = 3
_MEMORY = {"total": PROPERTIES.total_memory, "free": PROPERTIES.total_memory, "used": 0}
# What each function of NVML writes through its pointers, in their order.
_NVML: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["Init", "InitWithFlags", "Shutdown", "DeviceGetHandleByIndex"], ()),
    "DeviceGetCount": (1,),
    "DeviceGetName": (PROPERTIES.name.encode(),),
    "DeviceGetUUID": (_UUID.encode(),),
    "DeviceGetCudaComputeCapability": CAPABILITY,
    "DeviceGetMemoryInfo": (_MEMORY,),
    "SystemGetDriverVersion": (_DRIVER.encode(),),
    "SystemGetCudaDriverVersion": (12080,),
}
_FIELDS = {
    "index": 0,
    "count": 1,
    "name": PROPERTIES.name,
    "gpu_name": PROPERTIES.name,
    "uuid": _UUID,
    "driver_version": _DRIVER,
    "compute_cap": "{}.{}".format(*CAPABILITY),
    **{f"memory.{name}": f"{size >> 20} MiB" for name, size in _MEMORY.items()},
}
_SMI = f"""
import sys
text, fields = " ".join(sys.argv), {_FIELDS!r}
asked = text.partition("--query-gpu")[2].lstrip("= ").split(" -")[0].replace(" ", "")
if asked:
    row = ", ".join(str(fields.get(name, "[N/A]")) for name in asked.split(","))
    if "noheader" not in text:
        print(asked.replace(",", ", "))
    print(row.replace(" MiB", "") if "nounits" in text else row)
elif " -L" in text or "--list-gpus" in text:
    print("GPU 0: {PROPERTIES.name} (UUID: {_UUID})")
else:
    print("Driver Version: {_DRIVER}  CUDA Version: {_CUDA}\\n0  {PROPERTIES.name}")
"""


class _Nvml:
    def __getattr__(self, name: str) -> Any:
        values = _NVML.get(name.removeprefix("nvml").partition("_v")[0])

        def function(*args: Any) -> int:
            pointers = (arg for arg in args if hasattr(arg, "_obj") or hasattr(arg, "raw"))
            targets = (getattr(pointer, "_obj", pointer) for pointer in pointers)
            for target, value in zip(targets, values or (), strict=False):
                for field, each in value.items() if isinstance(value, dict) else [("value", value)]:
                    setattr(target, field, each)
            return _NOT_SUPPORTED if values is None else 0

        return function


class _Library(ctypes.CDLL):
    def __new__(cls, name: Any = None, *args: Any, **kwargs: Any) -> Any:
        return _Nvml() if "libnvidia-ml" in str(name) and is_users() else super().__new__(cls)


class _Version(types.ModuleType):
    @property
    def cuda(self) -> str | None:
        return vars(self)["cuda"] or (_CUDA if is_users() else None)

    @cuda.setter
    def cuda(self, value: str | None) -> None:
        vars(self)["cuda"] = value


def install(stack: ExitStack) -> None:
    put(stack, ctypes, "CDLL", _Library)
    stack.callback(setattr, torch.version, "__class__", type(torch.version))
    torch.version.__class__ = _Version
    program = Path(stack.enter_context(tempfile.TemporaryDirectory()), "nvidia-smi")
    program.with_suffix(".py").write_text(_SMI)
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -S "$0.py" "$@"\n')
    program.chmod(0o700)
    path = os.pathsep.join([str(program.parent), os.environ.get("PATH", os.defpath)])
    stack.enter_context(mock.patch.dict(os.environ, PATH=path))
