"""`watch`: compare what a job compiles with eager, while it runs."""

from __future__ import annotations

import atexit
import multiprocessing.util

from ..activation import job
from ..activation.watching import ON_FAULT
from ..process import ranks
from ..report.summary import one_line
from . import monitor
from .session import SESSIONS, Session

_has_reported = False


class Watch:
    """It lasts until the end of its `with` block, or else of the process."""

    def __init__(self, on_fault: str, unasked: bool = False) -> None:
        """Starts it. `unasked`: it was not this process's own code that started it."""
        self._session, self._unasked = Session(raises=on_fault == "raise"), unasked
        self._end = monitor.start(self._session)
        atexit.register(self.__exit__)
        multiprocessing.util.register_after_fork(self, Watch._in_a_worker)

    def _in_a_worker(self) -> None:
        """Arranges for its end in a fork. One that multiprocessing forks does not run `atexit`."""
        self._unasked = True
        multiprocessing.util.Finalize(None, self.__exit__, exitpriority=0)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        global _has_reported
        atexit.unregister(self.__exit__)
        if self._session not in SESSIONS:
            return
        self._end()
        findings = self._session.take()
        if findings and self._unasked:
            ranks.hand_in(findings.to_dict())
        if findings or self._is_missed():
            ranks.say(one_line(findings))
            _has_reported = True

    def _is_missed(self) -> bool:
        """Whether to say that nothing was checked. A launcher or a helper has no need to."""
        if _has_reported or self._session.had_inner:
            return False
        return not self._unasked or (job.is_first() and not ranks.handed_in())


def watch(on_fault: str = "warn") -> Watch:
    """From now on, compare the first calls of each graph that is compiled with eager.

    As a context manager, it ends with its block. A fault is told on standard error when it is met.

    Args:
        on_fault: "warn", or "raise" to get a LayoutError from the call in place of its result.
    """
    if on_fault not in ON_FAULT:
        raise ValueError(f"on_fault={on_fault!r}: give one of {list(ON_FAULT)}")
    return Watch(on_fault)
