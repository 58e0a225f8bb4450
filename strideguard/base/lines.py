"""Finds the user's line in a stack."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

_OURS = str(Path(os.path.abspath(__file__)).parents[1])
_FRAMEWORK = (os.path.dirname(torch.__file__) + os.sep, _OURS + os.sep, "<")
_STANDARD = sysconfig.get_path("stdlib")
_TRITON = r"(?:\w+-packages|python)[\\/]triton"  # libraries have folders of that name too
_TOOLS = re.compile(rf"[\\/](_pytest|pluggy|{_TRITON}|torchinductor_[^\\/]*)[\\/]")


def first_of_user(frames: Iterable[tuple[str, int]]) -> str | None:
    for file, line in frames:
        standard = file.startswith(_STANDARD) and "-packages" not in file
        if not (standard or file.startswith(_FRAMEWORK) or _TOOLS.search(file)):
            return f"{file}:{line}"
    return None


def here() -> str | None:
    """The innermost line of the user's on the stack."""

    def frames() -> Iterable[tuple[str, int]]:
        frame: Any = sys._getframe()
        while frame:
            yield frame.f_code.co_filename, frame.f_lineno
            frame = frame.f_back

    return first_of_user(frames())


def in_text(stack_trace: str | None) -> str | None:
    """The innermost line of the user's in a printed stack."""
    return first_of_user(frames_in(stack_trace))


def frames_in(stack_trace: str | None) -> list[tuple[str, int]]:
    """The files and lines of a printed stack, innermost first."""
    found = re.findall(r'File "(.*)", line (\d+)', stack_trace or "")
    return [(file, int(line)) for file, line in reversed(found)]
