"""Checks the calls of each autograd.Function that launches a Triton kernel, as those of an op.

Whether it does is known only afterwards, and perhaps only in backward. So the arguments are
copied before the call, and the check comes after whichever of the two has launched one.
"""

from __future__ import annotations

import collections
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ..intercept.functions import APPLY
from ..process.busy import checking, is_checking
from ..report.reasons import Note, Reason
from ..tensors import limits
from ..tensors.calls import Call
from ..tensors.copies import copied
from ..tensors.trees import tensors
from ..triton.launches import JIT, Launch
from . import sweeps
from .op_calls import is_real
from .session import SESSIONS, Session

_FIRST = 2  # distinct calls that are checked even if only their sizes are new
_IDLE = 20  # calls in a row without a launch, after which a function's are no longer copied
_WITH_BACKWARD = 2  # times as long as a forward
_KEY = "strideguard"
_idle: weakref.WeakKeyDictionary[Session, collections.Counter[Any]] = weakref.WeakKeyDictionary()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[_Call | None] = []  # whose forward is running, the innermost last


_thread = _Thread()


class _Call:
    def __init__(self, session: Session, function: Any, call: Call) -> None:
        self.session, self.function, self.name = session, function, function.__name__
        self.record = sweeps.record_of(session, function)
        self.kernels: set[str] = set()  # that it has launched
        self._idle = _idle.setdefault(session, collections.Counter())
        self._idle[function] += 1
        self._grad, self._start = torch.is_grad_enabled(), time.monotonic()
        devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        self._autocast = {device: torch.get_autocast_dtype(device) for device in devices}
        self._key, self._copy = None, None
        self._backward: set[str] = set()  # stands for its kernels, which are not known yet
        self._has_tried_backward = False
        self._unchecked = limits.obstacle([call]) or sweeps.why_not()
        if not self._unchecked:
            self._key = sweeps.key_of(session, call)
            is_new = self._key not in self.record.reports and self._idle[function] <= _IDLE
            if is_new and self.record.is_due(session, self.name, call, _FIRST):
                self._copy = copied(call)

    def returned(self, result: Any) -> None:
        self._seconds = _WITH_BACKWARD * (time.monotonic() - self._start)
        nodes = (t.grad_fn for t in tensors(result))
        node = next((n for n in nodes if isinstance(n, self.function._backward_cls)), None)
        self._is_checked = bool(self.kernels)
        if node is not None:
            self._backward = {f"the backward of {self.name}"}
            node.metadata[_KEY] = self
            node.register_hook(self._after_backward)
        if self._is_checked:
            self._check()

    def _after_backward(self, *_: Any) -> None:
        if self.kernels and self.session in SESSIONS and not self._is_checked:
            self._is_checked = True
            with _aside(self.session, self.name):
                self._check()
        if self._has_tried_backward:
            self.session.findings.tried.update(self.kernels)

    def _check(self) -> None:
        session, (copy, self._copy) = self.session, (self._copy, None)
        was_idle, self._idle[self.function] = self._idle[self.function] > _IDLE, 0
        kernels = self.kernels | self._backward
        if self._key in self.record.reports:
            sweeps.conclude(session, self.record.reports[self._key])
        elif self._unchecked or was_idle:
            why = self._unchecked or f"its {_IDLE} calls before launched no kernel"
            session.note(Note(Reason.UNSUPPORTED, f"{self.name}, because {why}"))
        elif copy and (seconds := sweeps.time_for(session, self.name, kernels, self._seconds)):
            with ExitStack() as stack:
                stack.enter_context(torch.set_grad_enabled(self._grad))
                for device, dtype in self._autocast.items():
                    stack.enter_context(torch.autocast(device, dtype))
                report = self.record.open(self._key, self.name, copy)
                sweeps.sweep(session, self.function.apply, copy, report, self.kernels, seconds)
            fails = any(gap.reason is Reason.FAILS_IN_EAGER for gap in report.not_checked)
            if len(report.checked) > 1 and not fails:
                self._has_tried_backward = True
                session.allowance.tried.update(self._backward)
            if report.checked:
                session.findings.functions.add(self.name)
                session.count(function_calls=1, layouts=len(report.checked))
            self.record.tell(session, report)


def on_launch(launch: Launch) -> None:
    """Notes a launch.

    It counts for the innermost function alone, whose callers are then plain Python.
    """
    if _thread.calls:
        call = _thread.calls[-1]
    else:
        node = torch._C._current_autograd_node()
        call = None if node is None else node.metadata.get(_KEY)
    if call and not is_checking():
        call.kernels.add(launch.name)


@contextmanager
def _aside(session: Session, name: str) -> Iterator[None]:
    with session.guarding(name), checking():
        yield


def _before(function: Any, call: Call) -> _Call | None:
    session = SESSIONS[-1] if SESSIONS else None
    if not (session and session.sweeps and session.options.ops and JIT in sys.modules):
        return None
    if not is_checking() and function.__module__.partition(".")[0] != "torch":
        with _aside(session, function.__name__):
            return _Call(session, function, call) if is_real(call) else None
    return None


def _after(watched: _Call, result: Any) -> None:
    with _aside(watched.session, watched.name):
        watched.returned(result)


def apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
    prior = set_eval_frame(None)  # Dynamo is to see the function's frames, and none of ours
    try:
        _thread.calls.append(watched := _before(function, (args, kwargs)))
    finally:
        set_eval_frame(prior)
    try:
        result = APPLY(function, *args, **kwargs)
    finally:
        _thread.calls.pop()
    prior = set_eval_frame(None)
    try:
        if watched:
            _after(watched, result)
    finally:
        set_eval_frame(prior)
    return result
