"""Checks the calls that a program makes of custom ops: against their fakes, or in a sweep."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ...patches._infra import lines
from ...patches._infra.operators import is_custom
from ..core import limits
from ..core.busy import checking, is_checking
from ..core.calls import Call, overload_of
from ..core.report import LayoutError, Report, add, brief, note
from ..core.trees import tensors
from . import effects, ranks
from .session import SESSIONS, Session
from .spies import Spy

_QUIET_CALLS = 100  # in a row with no new layout, after which an op is left alone
_Reports = dict[Any, dict[Any, Report]]  # by op, and by what is distinct about the call
_reports: weakref.WeakKeyDictionary[Session, _Reports] = weakref.WeakKeyDictionary()


def on_call(spy: Spy, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    make = functools.partial(_watched, spy, (args, kwargs))
    tape = effects.current()
    return tape.call(spy.op, (args, kwargs), make) if tape else make()


def _is_real(call: Call) -> bool:
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    if torch._C._are_functorch_transforms_active() or limits.is_capturing():
        return False
    found, is_fake = tensors(call), torch._subclasses.fake_tensor.is_fake
    return bool(found) and not any(is_fake(t) or t.is_meta for t in found)


def _watched(spy: Spy, call: Call) -> Any:
    session = SESSIONS[-1] if SESSIONS else None
    after = None
    if session and session.options.ops and not is_checking():
        spy.quiet += 1
        with session.guarding(str(spy.op)), checking():
            after = _before(session, spy, call) if _is_real(call) else None
        if spy.quiet > _QUIET_CALLS and not session.sweeps and not effects.is_recording():
            spy.step_out()
    result = spy.real(*call[0], **call[1])
    if session and after:
        with session.guarding(str(spy.op)), checking():
            after(result)
    return result


def _before(session: Session, spy: Spy, call: Call) -> Callable[[Any], None] | None:
    """Make the checks that come before the call, and return the one that needs its result."""
    try:
        op = overload_of(spy.op, call)
    except RuntimeError:  # the call itself is about to say so
        return None
    if not is_custom(op):
        return None
    if problem := limits.obstacle([call]):
        session.note(f"{op}, because {problem}")
        return None
    layouts = [(t.shape, t.stride(), t.dtype, t.device, t.requires_grad) for t in tensors(call)]
    offsets = [t.storage_offset() for t in tensors(call)] if session.sweeps else ()
    key = *layouts, *offsets, str(session.options.layouts)
    reports = _reports.setdefault(session, collections.defaultdict(dict))[op]
    if key in reports:
        spy.quiet *= not session.stops_at(reports[key])
        _conclude(session, reports[key])
    elif len(reports) >= session.options.op_calls:
        session.note(f"{op}, beyond its first {session.options.op_calls} distinct calls")
    else:
        spy.quiet, reports[key] = 0, Report(str(op))
        if session.sweeps and not (why := _cannot_sweep(op)):
            reports[key] = _sweep(session, op, call)
            _tell(session, reports, key)
            return None
        if session.sweeps:
            note(reports[key], f"other layouts, because {why}")
        return functools.partial(_against_fake, session, op, call, reports, key)
    return None


def _cannot_sweep(op: Any) -> str | None:
    if effects.is_effectful(op):
        return "it has effects, which would happen again"
    return "it may hold a collective, which would run again" if ranks.has_peers() else None


def _sweep(session: Session, op: Any, call: Call) -> Report:
    from ..op.check import check_op

    return check_op(
        op,
        *call,
        raise_exception=False,
        layouts=session.options.layouts,
        interpret=session.interpret,
        isolate=True,
        timeout=session.options.timeout,
    )


def _against_fake(
    session: Session, op: Any, call: Call, reports: dict[Any, Report], key: Any, result: Any
) -> None:
    from ..core import fakes, repro

    report = reports[key]
    try:
        fault = fakes.first_difference(op, *call, result)
    except Exception as error:
        why = "the op has none" if fakes.has_no_fake(error) else f"it raised {brief(error)}"
        note(report, f"the fake, because {why}")
    else:
        report.checked.append("as given")
        if fault:
            fault.source, fault.repro = lines.here(), repro.of_call(op, *call, fault)
            add(report, fault, "as given")
    _tell(session, reports, key)


def _tell(session: Session, reports: dict[Any, Report], key: Any) -> None:
    report = reports[key]
    if report.checked:
        session.findings.ops.add(report.subject)
        session.count(op_calls=1, layouts=len(report.checked))
    others = [each for each in list(reports.values()) if each is not report]
    told = {(fault.kind, fault.argument) for each in others for fault in each.faults}
    for fault in report.faults:
        if (fault.kind, fault.argument) not in told:
            session.announce(f"the op {report.subject}", fault)
    _conclude(session, report)


def _conclude(session: Session, report: Report) -> None:
    session.keep(report)
    if session.stops_at(report):
        raise LayoutError(report)
