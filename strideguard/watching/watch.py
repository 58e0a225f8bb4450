"""`watch`: compare what a job compiles with eager, while it runs."""

from __future__ import annotations

import atexit
import logging
import math
import multiprocessing.util

from ..activation import job
from ..activation.watching import FALLBACK, ON_FAULT
from ..process import ranks
from ..report.findings import Options
from ..report.report import Fault
from ..report.summary import gaps_of, one_line
from . import monitor
from .session import SESSIONS, Session

_has_reported = False


class Watch:
    """It lasts until the end of its `with` block, or else of the process."""

    def __init__(self, on_fault: str, unasked: bool = False) -> None:
        """Starts it. `unasked`: it was not this process's own code that started it."""
        self._session, self._unasked = Session(Options(sampled=True), on_fault=on_fault), unasked
        self._end = monitor.start(self._session)
        atexit.register(self._at_exit)
        multiprocessing.util.register_after_fork(self, Watch._in_a_worker)

    @property
    def faults(self) -> list[Fault]:
        """Those found so far. Each gets its op when blame has ended, as it has after the block."""
        return self._session.findings.distinct_faults()

    @property
    def not_checked(self) -> list[str]:
        return list(gaps_of(self._session.findings))

    def __repr__(self) -> str:
        return f"<strideguard.watch: {one_line(self._session.findings)}>"

    def _in_a_worker(self) -> None:
        """Arranges for its end in a fork. One that multiprocessing forks does not run `atexit`."""
        self._unasked = True
        multiprocessing.util.Finalize(None, self._at_exit, exitpriority=0)

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, kind: object = None, *_: object) -> None:
        """Among ranks, the job may go on after the block, so what is slow is left for its exit."""
        self._finish(0 if kind is KeyboardInterrupt else ranks.patience())
        if not self._session.diagnoses or kind is KeyboardInterrupt:
            atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        self._finish(math.inf)

    def _finish(self, seconds: float) -> None:
        global _has_reported
        was_on = self._session in SESSIONS
        if was_on:
            self._end()
        self._session.finish_diagnoses(seconds)
        findings = self._session.findings
        if was_on and findings and self._unasked:
            self._session.hand_in()
        if was_on and (findings or self._is_missed()):
            ranks.say(one_line(findings), logging.WARNING if findings.faults else logging.INFO)
            _has_reported = True

    def _is_missed(self) -> bool:
        """Whether to say that nothing was checked. A launcher or a helper has no need to."""
        if _has_reported or self._session.had_inner:
            return False
        return not self._unasked or (job.is_first() and not ranks.handed_in())


def watch(on_fault: str = FALLBACK) -> Watch:
    """From now on, compare each compiled graph's first calls with eager, and some later ones.

    As a context manager, it ends with its block. A fault is told to the logger `strideguard` when
    it is met, and is among the `.faults` of what this returns.

    Args:
        on_fault: "fallback" to get eager's result from the call, and right ones from then on;
            "raise" to get a LayoutError in its place; "warn" only to be told.
    """
    if on_fault not in ON_FAULT:
        raise ValueError(f"on_fault={on_fault!r}: give one of {list(ON_FAULT)}")
    return Watch(on_fault)
