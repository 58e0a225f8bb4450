"""A threaded CPU loop over a size such as `last - first` fails to compile: ZeroDivisionError.

torch divides by its guess for the loop's length, which is 0. Here that loop gets one thread, as
it does in later versions.
"""

from __future__ import annotations

from typing import Any

from torch._inductor.codegen.cpp import CppKernel

from ...base import record
from ...base.edit import Edit, Function


def _depth(original: Function, self: Any, max_parallel_depth: Any, threads: int) -> Any:
    try:
        return original(self, max_parallel_depth, threads)
    except ZeroDivisionError:
        record.note("view.differences", "a loop", "runs on one thread")
        return original(self, max_parallel_depth, 1)


def install(edit: Edit) -> None:
    edit.wrap(CppKernel, "decide_parallel_depth", _depth)
