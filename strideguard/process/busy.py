"""Whether this thread is inside a check, whose own calls are not to be checked in turn."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_local = threading.local()


def is_checking() -> bool:
    return getattr(_local, "on", False)


@contextmanager
def checking(on: bool = True) -> Iterator[None]:
    before, _local.on = is_checking(), on
    try:
        yield
    finally:
        _local.on = before
