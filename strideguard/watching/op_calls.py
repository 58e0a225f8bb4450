"""Checks the calls that a program makes of custom ops: against their fakes, or in a sweep."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..base import lines
from ..base.operators import is_custom
from ..intercept.op_interceptors import OpInterceptor
from ..process import gpu
from ..process.busy import checking, is_checking
from ..process.torch_errors import brief
from ..replay import effects
from ..report.reasons import Note, Reason
from ..report.report import Report, add, note
from ..tensors import limits
from ..tensors.calls import Call, overload_of
from ..tensors.trees import tensors
from . import sweeps
from .session import SESSIONS, Session

_QUIET_CALLS = 100  # in a row with no new layout, after which an op is left alone


def on_call(interceptor: OpInterceptor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    make = functools.partial(_watched, interceptor, (args, kwargs))
    tape = effects.current()
    return tape.call(interceptor.op, (args, kwargs), make) if tape else make()


def is_real(call: Call) -> bool:
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    if torch._C._are_functorch_transforms_active() or gpu.is_capturing():
        return False
    found, is_fake = tensors(call), torch._subclasses.fake_tensor.is_fake
    return bool(found) and not any(is_fake(t) or t.is_meta for t in found)


def _watched(interceptor: OpInterceptor, call: Call) -> Any:
    session = SESSIONS[-1] if SESSIONS else None
    after = None
    if session and session.options.ops and not is_checking():
        interceptor.quiet += 1
        with session.guarding(str(interceptor.op)), checking():
            after = _before(session, interceptor, call) if is_real(call) else None
        if interceptor.quiet > _QUIET_CALLS and not session.sweeps and not effects.is_recording():
            interceptor.step_out()
    result = interceptor.real(*call[0], **call[1])
    if session and after:
        with session.guarding(str(interceptor.op)), checking():
            after(result)
    return result


def _before(
    session: Session, interceptor: OpInterceptor, call: Call
) -> Callable[[Any], None] | None:
    """Make the checks that come before the call, and return the one that needs its result."""
    try:
        op = overload_of(interceptor.op, call)
    except RuntimeError:  # the call itself is about to say so
        return None
    if not is_custom(op):
        return None
    if problem := limits.obstacle([call]):
        session.skip(Reason.UNSUPPORTED, str(op), problem)
        return None
    record, key = sweeps.record_of(session, op), sweeps.key_of(session, call)
    if key in record.reports:
        if session.stops_at(record.reports[key]):
            interceptor.quiet = 0
        sweeps.conclude(session, record.reports[key])
    elif record.is_due(session, str(op), call, session.options.op_calls):
        interceptor.quiet, report = 0, record.open(key, str(op), call)
        if session.sweeps and not (why := _cannot_sweep(op)):
            sweeps.sweep(session, op, call, report)
            _tell(session, op, report)
            return _noting_kernels(session) if len(report.checked) > 1 else None
        if session.sweeps:
            note(report, Note(Reason.UNSUPPORTED, f"other layouts, because {why}"))
        return functools.partial(_against_fake, session, op, call, report)
    return None


def _noting_kernels(session: Session) -> Callable[[Any], None]:
    """Returns what counts the kernels that have been launched since as tried."""
    before = session.launches.copy()
    return lambda _: session.findings.tried.update(session.launches - before)


def _cannot_sweep(op: Any) -> str | None:
    if effects.is_effectful(op):
        return "it has effects, which would happen again"
    return sweeps.why_not()


def _against_fake(session: Session, op: Any, call: Call, report: Report, result: Any) -> None:
    from ..compare import fakes
    from ..process import torch_errors
    from ..report import repro

    try:
        fault = fakes.first_difference(op, *call, result)
    except Exception as error:
        why = "the op has none" if torch_errors.has_no_fake(error) else f"it raised {brief(error)}"
        note(report, Note(Reason.UNSUPPORTED, f"the fake, because {why}"))
    else:
        report.checked.append("as given")
        if fault:
            fault.source, fault.repro = lines.here(), repro.of_call(op, *call, fault)
            add(report, fault, "as given")
    _tell(session, op, report)


def _tell(session: Session, op: Any, report: Report) -> None:
    if report.checked:
        session.findings.ops.add(report.subject)
        session.count(op_calls=1, layouts=len(report.checked))
    sweeps.record_of(session, op).tell(session, report)
