"""Tries the plain functions of a library that launch Triton kernels in other layouts, as ops.

Whether one does is known only afterwards. So the arguments are copied before the call.
"""

from __future__ import annotations

import collections
import functools
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from types import CodeType

import torch

from ..intercept import launchers, op_interceptors
from ..intercept.launchers import After, Entered
from ..process.busy import checking, is_checking
from ..process.errors import Unchecked
from ..replay.wrapper import Wrapper
from ..report.reasons import Note, Reason
from ..tensors import limits
from ..tensors.copies import copied
from ..tensors.derived import GIVEN
from ..triton.launches import JIT, Launch
from . import function_calls, sweeps
from .op_calls import is_real
from .session import SESSIONS, Session

_FIRST = 2  # distinct calls that are checked even if only their sizes are new
_IDLE = 20  # calls in a row without a launch, after which a function's are no longer copied
_OTHERS = function_calls.apply.__code__, op_interceptors.OpInterceptor.__call__.__code__
_idle: weakref.WeakKeyDictionary[Session, collections.Counter[CodeType]] = (
    weakref.WeakKeyDictionary()
)


def _before(session: Session, entered: Entered) -> After | None:
    code, idle = entered.shown.__code__, _idle.setdefault(session, collections.Counter())
    idle[code] += 1
    wrapper = Wrapper(entered.function, entered.shown)
    name, record = wrapper.__qualname__, sweeps.record_of(session, code)

    def skip(why: str, _: object) -> None:
        idle[code] = 0
        session.skip(Reason.UNSUPPORTED, name, why)

    if idle[code] > _IDLE:
        return functools.partial(skip, f"its {_IDLE} calls before launched no kernel")
    call = wrapper.named(entered.args, entered.kwargs)
    if why := limits.obstacle([call]) or sweeps.why_not():
        return functools.partial(skip, why)
    if not is_real(call):
        return None
    key, start = sweeps.key_of(session, call), time.monotonic()
    if key not in record.reports and not (gap := record.limit(session, name, call, _FIRST)):
        wrapper.freeze()
        call = copied(call)

    def after(kernels: set[str]) -> None:
        idle[code] = 0
        if key in record.reports:
            sweeps.conclude(session, record.reports[key])
        elif gap:
            session.note(gap)
        elif seconds := sweeps.time_for(session, name, kernels, time.monotonic() - start):
            report = record.open(key, name, call)
            sweeps.sweep(session, wrapper, call, report, kernels, seconds)
            # What the call's own launches miss has been told of their kernels.
            report.faults = [fault for fault in report.faults if fault.layout != GIVEN]
            if report.checked:
                session.findings.wrappers.add(name)
                session.count(wrapper_calls=1, layouts=len(report.checked))
            record.tell(session, report)

    return after


def _on_call(entered: Callable[[], Entered]) -> After | None:
    if is_checking() or not (JIT in sys.modules and SESSIONS and SESSIONS[-1].options.ops):
        return None
    session = SESSIONS[-1]
    try:
        with checking():
            after = _before(session, entered())
    except Exception as error:  # which matters only if it turns out to launch a kernel
        after = functools.partial(_raise, error)

    def guarded(kernels: set[str]) -> None:
        with session.guarding("a function that launches a kernel"), checking():
            after(kernels)  # type: ignore[misc]

    return after and guarded


def _raise(error: Exception, _: object) -> None:
    raise error


def on_launch(launch: Launch) -> None:
    """Notes a launch, unless it is part of a backward, which is tried with its forward."""
    if not is_checking() and torch._C._current_autograd_node() is None:
        launchers.note_launch(launch, _OTHERS)


@contextmanager
def watched(session: Session) -> Iterator[None]:
    """Sees the calls that this thread makes in the block."""
    if launchers.are_seen() or (JIT not in sys.modules and not find_spec("triton")):
        yield
        return
    with launchers.seen_by(_on_call) as is_seen:
        if not is_seen:
            session.note(Note(Reason.UNSUPPORTED, "plain functions, because a profiler is on"))
        try:
            yield
        except Unchecked:  # a launch was given up, so its callers have not been idle
            _idle.pop(session, None)
            raise
