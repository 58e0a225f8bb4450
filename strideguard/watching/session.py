"""One watch: what it is to check, what it has found, and what it does about a fault."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..process import ranks
from ..report.findings import Findings, Options
from ..report.known import KnownFailures
from ..report.reasons import Note, Reason, why
from ..report.report import Fault, LayoutError, Report

_MOST_ECHOES = 3  # ranks that say in one line that they have met a fault too


@dataclasses.dataclass(eq=False)
class Session:
    options: Options = dataclasses.field(default_factory=Options)
    interpret: bool = False
    sweeps: bool = False  # whether custom ops are also tried in other layouts
    tells: bool = True  # on standard error; pytest has its own place
    raises: bool = False
    known: KnownFailures = dataclasses.field(default_factory=KnownFailures)
    had_inner: bool = False  # another session has stood in for it
    findings: Findings = dataclasses.field(default_factory=Findings)
    # Held only to update the findings: a check may wait for a thread that has its own to make.
    _lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)

    def take(self) -> Findings:
        """Returns what has been found since the last time."""
        with self._lock:
            findings, self.findings = self.findings, Findings()
        return findings

    def count(self, **more: int) -> None:
        with self._lock:
            self.findings.counts.update(more)

    def note(self, gap: Note) -> None:
        with self._lock:
            self.findings.note(gap)

    @contextmanager
    def guarding(self, subject: str) -> Iterator[None]:
        """Keeps whatever goes wrong in a check out of the program, and counts it as not checked."""
        try:
            yield
        except LayoutError:
            raise
        except Exception as error:
            self.note(Note(Reason.of(error), f"{subject}, because {why(error)}"))

    def announce(self, subject: str, fault: Fault) -> bool:
        """Tell a new fault, in full if no other rank has. Returns whether none has."""
        if not self.tells or self.known.reason_for(fault):
            return True
        place = ranks.place_among_finders(f"{subject} {fault.identity}")
        if place == 1:
            ranks.say(f"a fault in {subject}\n{fault}")
        elif place <= 1 + _MOST_ECHOES:
            more = "; further ranks tell it only at exit" if place == 1 + _MOST_ECHOES else ""
            ranks.say(f"the same fault as on another rank, at {fault.source}{more}")
        ranks.hand_in(
            dataclasses.replace(self.findings, faults=[*self.findings.faults, fault]).to_dict()
        )
        return place == 1

    def stops_at(self, report: Report) -> bool:
        return self.raises and not all(map(self.known.reason_for, report.faults))

    def keep(self, report: Report) -> None:
        with self._lock:
            self.findings.keep(report)
        if report.faults and self.tells:
            ranks.hand_in(self.findings.to_dict())


# The last one is in force, for every thread: CUDA runs backward on another than the program's.
SESSIONS: list[Session] = []
