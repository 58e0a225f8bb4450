"""Errors that are about the check or the command, not about the program."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager


class Unchecked(Exception):
    """A limit of the check was met, which says nothing about the program either way."""


class FailsInEager(Unchecked):
    """There is nothing to compare with."""


class NoMemory(Unchecked):
    """A run that the check needs does not fit in memory."""


class Broken(Unchecked):
    """An error of ours has ended the check."""


class UsageError(Exception):
    """The command cannot do what it was asked; the message says why."""


class OutOfTime(Exception):
    """The time that a search for a fault's cause was given is over."""


def log_discarded(error: BaseException, during: str) -> None:
    """Logs, at the level DEBUG, an error that goes no further."""
    logging.getLogger("strideguard").debug("an error in %s", during, exc_info=error)


@contextmanager
def discarding_errors(during: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log_discarded(error, during)


def limit_behind(error: BaseException | None) -> Unchecked | None:
    """Returns the limit of ours that has led to this error, if one has."""
    seen: list[BaseException] = []
    while error is not None and error not in seen and not isinstance(error, Unchecked):
        seen.append(error)
        error = error.__cause__ or error.__context__
    return error if isinstance(error, Unchecked) else None
