"""One watch: what it is to check, what it has found, and what it does about a fault."""

from __future__ import annotations

import collections
import dataclasses
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from ..activation.watching import FALLBACK, RAISE, WARN
from ..process import ranks
from ..process.errors import log_discarded
from ..report.findings import Findings, Options
from ..report.known import KnownFailures
from ..report.reasons import Note, Reason, why
from ..report.report import Fault, LayoutError, Report
from .allowance import Allowance

if TYPE_CHECKING:
    from ..blame.diagnosis import Diagnosis

SAMPLING_SHARE = 0.005  # of the job's time: half of the 1% that a watch may cost it
_MOST_ECHOES = 3  # ranks that say in one line that they have met a fault too


@dataclasses.dataclass(eq=False)
class Session:
    options: Options = dataclasses.field(default_factory=Options)
    interpret: bool = False
    sweeps: bool = False  # whether custom ops are also tried in other layouts
    tells: bool = True  # as it happens; pytest has its own place
    on_fault: str = WARN
    known: KnownFailures = dataclasses.field(default_factory=KnownFailures)
    had_inner: bool = False  # another session has stood in for it
    findings: Findings = dataclasses.field(default_factory=Findings)
    diagnoses: list[Diagnosis] = dataclasses.field(default_factory=list)
    sampling_seconds: float = 0
    launches: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    allowance: Allowance = dataclasses.field(default_factory=Allowance)
    _began: float = dataclasses.field(default_factory=time.monotonic)
    _places: dict[str, int] = dataclasses.field(default_factory=dict)  # among the ranks, by finding
    _causes_told: set[str] = dataclasses.field(default_factory=set)
    # Held only to update the findings: a check may wait for a thread that has its own to make.
    _lock: threading.RLock = dataclasses.field(default_factory=threading.RLock)

    @property
    def falls_back(self) -> bool:
        return self.on_fault == FALLBACK

    @property
    def only_warns(self) -> bool:
        return self.on_fault == WARN

    @property
    def waits(self) -> bool:
        """Whether a faulty call waits for blame: it is about to raise, or it is part of a test."""
        return self.on_fault == RAISE or self.sweeps

    def can_afford(self, seconds: float) -> bool:
        """Whether a sampled check that takes so long is within the budget."""
        return self.sampling_seconds + seconds <= SAMPLING_SHARE * (time.monotonic() - self._began)

    def finish_diagnoses(self, seconds: float) -> None:
        """Waits at most so long. What needs the job's own process is done if time allows."""
        from_now = time.monotonic() + seconds
        if seconds and not all(each.is_over for each in self.diagnoses):
            self.say("waiting for the search for a fault's cause to end")
        for each in self.diagnoses.copy():
            each.finish(from_now - time.monotonic())
        self.diagnoses = [each for each in self.diagnoses if not each.is_over]

    def take(self) -> Findings:
        """Returns what has been found since the last time."""
        with self._lock:
            findings, self.findings = self.findings, Findings()
        return findings

    def count(self, **more: int) -> None:
        with self._lock:
            self.findings.counts.update(more)

    def say(self, text: str) -> None:
        if self.tells:
            ranks.say(text)

    def note(self, gap: Note, cause: str | None = None) -> None:
        """Keeps it, and tells the first of each cause at once, since a server never exits."""
        with self._lock:
            self.findings.note(gap)
            is_new = (cause := cause or gap.parts[-1]) not in self._causes_told
            self._causes_told.add(cause)
        if is_new and not self.sweeps:  # which end in a summary
            self.say(f"not checked: {gap}")

    def skip(self, reason: Reason, subject: str, cause: str) -> None:
        self.note(Note(reason, f"{subject}, because {cause}"), cause)

    @contextmanager
    def guarding(self, subject: str) -> Iterator[None]:
        """Keeps whatever goes wrong in a check out of the program, and counts it as not checked."""
        try:
            yield
        except LayoutError:
            raise
        except Exception as error:
            log_discarded(error, subject)
            self.skip(Reason.of(error), subject, why(error))

    def announce(self, subject: str, fault: Fault) -> bool:
        """Tell a new fault, in full if no other rank has. Returns whether none has."""
        if not self.tells or self.known.reason_for(fault):
            return True
        finding = f"{subject} {tuple(fault.identity)}"
        if finding in self._places:
            ranks.say(f"the same fault again, in another compile of {subject}")
            return self._places[finding] == 1
        place = self._places[finding] = ranks.place_among_finders(finding)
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
        return self.on_fault == RAISE and not all(map(self.known.reason_for, report.faults))

    def keep(self, report: Report) -> None:
        for gap in report.not_checked:
            self.note(gap.of(report.subject))
        with self._lock:
            self.findings.keep(report)
        if report.faults:
            self.hand_in()

    def hand_in(self) -> None:
        if self.tells:
            with self._lock:
                ranks.hand_in(self.findings.to_dict())


# The last one is in force, for every thread: CUDA runs backward on another than the program's.
SESSIONS: list[Session] = []


def guarding(subject: str) -> AbstractContextManager[None]:
    """Returns `Session.guarding` of the one in force, if there is one."""
    return SESSIONS[-1].guarding(subject) if SESSIONS else nullcontext()
