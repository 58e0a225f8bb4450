"""Tells the program's own errors in an eager run from those of the check around it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..process.errors import FailsInEager, Unchecked
from ..process.torch_errors import brief, is_crash, is_out_of_memory


@contextmanager
def failing_in_eager() -> Iterator[None]:
    """Turns an error of the block, which is the program's code, into FailsInEager."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Unchecked) or is_out_of_memory(error) or is_crash(error):
            raise
        raise FailsInEager(f"it fails in eager: {brief(error)}") from error
