"""Chooses the calls of an op or a function to try in other layouts, and keeps the reports."""

from __future__ import annotations

import collections
import enum
import math
import weakref
from collections.abc import Collection, Hashable, Iterator

import torch

from ..base.edit import Function
from ..process import budget, ranks
from ..replay.wrapper import Wrapper
from ..report.reasons import Note, Reason
from ..report.report import LayoutError, Report
from ..tensors.calls import Call
from ..tensors.derived import BY_ORDINARINESS
from ..tensors.layout import Layout
from ..tensors.trees import named_leaves, tensors
from .session import Session

_CHOICES = (type(None), bool, str, enum.Enum, torch.dtype)


def _traits(call: Call) -> Iterator[Hashable]:
    """Yields what a library chooses its code by, other than sizes."""
    yield torch.is_grad_enabled(), *map(torch.is_autocast_enabled, ("cpu", "cuda"))
    for name, leaf in named_leaves(call):
        if isinstance(leaf, torch.Tensor):
            yield name, leaf.dtype, leaf.device, leaf.requires_grad
            yield name, Layout.of(leaf).in_words(), *(size > 1 for size in leaf.shape)
        elif isinstance(leaf, (*_CHOICES, int, float)):
            yield name, leaf if isinstance(leaf, _CHOICES) else bool(leaf)


class Record:
    """The checked calls of one op or function in one session."""

    def __init__(self) -> None:
        self.reports: dict[Hashable, Report] = {}
        self._traits: set[Hashable] = set()

    def limit(self, session: Session, name: str, call: Call, first: int) -> Note | None:
        """Returns why the call is not to be checked, if so.

        The first few distinct calls are, and later ones with a new dtype, option or layout.
        """
        most = session.options.op_calls
        if len(self.reports) < min(first, most):
            return None
        if not session.sweeps or len(self.reports) >= min(first, most) + most:
            return Note(
                Reason.LIMIT, f"{name}, beyond its first {len(self.reports)} distinct calls"
            )
        if self._traits.issuperset(_traits(call)):
            text = f"{name}, in further calls with no new dtype, option or layout"
            return Note(Reason.LIMIT, text)
        return None

    def is_due(self, session: Session, name: str, call: Call, first: int) -> bool:
        if gap := self.limit(session, name, call, first):
            session.note(gap)
        return not gap

    def open(self, key: Hashable, name: str, call: Call) -> Report:
        self._traits.update(_traits(call))
        return self.reports.setdefault(key, Report(name))

    def tell(self, session: Session, report: Report) -> None:
        others = [each for each in list(self.reports.values()) if each is not report]
        told = {fault.identity for each in others for fault in each.faults}
        for fault in report.faults:
            if fault.identity not in told:
                session.announce(f"the op {report.subject}", fault)
        conclude(session, report)


_records: weakref.WeakKeyDictionary[Session, dict[Hashable, Record]] = weakref.WeakKeyDictionary()


def record_of(session: Session, op: Hashable) -> Record:
    return _records.setdefault(session, collections.defaultdict(Record))[op]


def key_of(session: Session, call: Call) -> Hashable:
    """Returns what is distinct about the call."""
    layouts = [(t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors(call)]
    more = [*(t.storage_offset() for t in tensors(call)), *_traits(call)] if session.sweeps else ()
    return *layouts, *more, str(session.options.layouts)


def why_not() -> str | None:
    return "it may hold a collective, which would run again" if ranks.has_peers() else None


def time_for(session: Session, name: str, kernels: Collection[str], call: float) -> float:
    """Returns the seconds for a sweep of a call that has taken so many, or 0 after a note."""
    if not (seconds := session.allowance.seconds_for(kernels, call, session.options.budget)):
        session.note(Note(Reason.LIMIT, f"{name}, in further calls for which no time was left"))
    return seconds


def sweep(
    session: Session,
    op: Function,
    call: Call,
    report: Report,
    kernels: Collection[str] = (),
    seconds: float = 0,
) -> None:
    """Tries the call in other layouts. It is known to launch the `kernels`."""
    from ..checks.check_op import check_op
    from ..replay.op_plan import GRADIENT, arguments_of

    arguments = [*arguments_of(op, call), GRADIENT]
    layouts = session.options.layouts
    if layouts == "all" and isinstance(op, Wrapper):
        layouts = BY_ORDINARINESS
    # An interpreted kernel does not hang while it is within its time.
    beyond = max(seconds - session.options.budget, 0) if seconds < math.inf else 0
    with budget.of(seconds or session.options.budget), session.allowance.spending():
        found = check_op(
            op,
            *call,
            raise_exception=False,
            layouts=layouts,
            interpret=session.interpret,
            isolate=True,
            timeout=session.options.timeout + beyond,
            contiguous=[name for name in arguments if session.known.spares(report.subject, name)],
        )
    vars(report).update(vars(found))
    if len(report.checked) > 1 or report.faults:
        session.findings.tried.update(kernels)
        session.allowance.tried.update(kernels)
    if report.checked:
        session.findings.arguments.update(f"{report.subject} {name}" for name in arguments)


def conclude(session: Session, report: Report) -> None:
    session.keep(report)
    if session.stops_at(report):
        raise LayoutError(report)
