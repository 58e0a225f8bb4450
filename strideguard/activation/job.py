"""A folder that a watched process shares with the processes that it starts.

Through it they agree on who tells a fault, and hand their findings to the first of them.
"""

from __future__ import annotations

import atexit
import os

_VARIABLE = "_STRIDEGUARD_JOB"
_first: int | None = None  # the process that began the job, if this is that or a fork of it


def begin() -> None:
    global _first
    os.environ[_VARIABLE], _first = os.urandom(8).hex(), os.getpid()
    atexit.register(_remove, os.environ[_VARIABLE], _first)


def join_or_begin() -> None:
    if _VARIABLE not in os.environ:
        begin()


def is_first() -> bool:
    return _first == os.getpid()


def _path(token: str) -> str:
    import tempfile

    return os.path.join(tempfile.gettempdir(), f"strideguard-{token}")


def folder() -> str | None:
    """None outside a job."""
    if _VARIABLE not in os.environ:
        return None
    os.makedirs(path := _path(os.environ[_VARIABLE]), 0o700, exist_ok=True)
    return path


def _remove(token: str, owner: int) -> None:
    import shutil

    if owner == os.getpid():
        shutil.rmtree(_path(token), ignore_errors=True)
