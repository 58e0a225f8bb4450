"""Whether this thread is inside a check, whose own calls are not to be checked in turn."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_local = threading.local()


def is_checking() -> bool:
    return getattr(_local, "depth", 0) > 0


@contextmanager
def checking() -> Iterator[None]:
    _local.depth = getattr(_local, "depth", 0) + 1
    try:
        yield
    finally:
        _local.depth -= 1
