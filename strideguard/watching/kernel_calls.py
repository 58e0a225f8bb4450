"""Counts the Triton launches of the program's own, and reports those that miss a tensor."""

from __future__ import annotations

import weakref

from ..process.busy import is_checking
from ..report.reasons import Note, Reason
from ..report.report import Report
from ..triton.launches import Launch
from . import sweeps
from .session import SESSIONS, Session

_told: weakref.WeakKeyDictionary[Session, set[tuple[str, str, bool]]] = weakref.WeakKeyDictionary()


def on_launch(launch: Launch) -> None:
    session = SESSIONS[-1] if SESSIONS else None
    if not (session and session.sweeps and session.options.ops) or is_checking():
        return
    if not launch.is_interpreted:
        text = "the loads and stores of Triton kernels, which show only in the interpreter"
        session.note(Note(Reason.UNSUPPORTED, text))
        return
    session.findings.kernels.add(launch.name)
    session.count(launches=1)
    session.launches[launch.name] += 1
    report, told = Report(launch.name, checked=["as given"]), _told.setdefault(session, set())
    for key, miss in launch.misses.items():
        report.faults.append(fault := launch.fault(miss))
        fault.seen_with.append("the program's own launch")
        if (launch.name, *key) not in told:
            told.add((launch.name, *key))
            session.announce(f"the kernel {launch.name}", fault)
    if session.options.int32:
        report.faults += launch.overflow_faults()
    else:
        session.findings.advice += launch.overflow_faults()
    sweeps.conclude(session, report)
