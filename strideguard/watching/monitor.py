"""Hooks into torch for as long as any session lasts. It imports the checks when they are due."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ..activation.importhook import Watcher
from ..base.edit import Edit, Function
from ..intercept import op_interceptors
from ..process import forking
from ..process.busy import is_checking
from ..report.findings import Findings
from ..triton import launches
from . import function_calls, kernel_calls, op_calls
from .session import SESSIONS, Session

_DYNAMO = "torch._dynamo"
_hooks = ExitStack()


def _compile(original: Function, self: Any, gm: Any, *args: Any, **kwargs: Any) -> Any:
    compile = functools.partial(original, self, gm, *args, **kwargs)
    if is_checking() or self.export or not SESSIONS:
        return compile()
    from .graph_calls import watched

    return watched(gm, self, compile)


def _hook_dynamo() -> None:
    if _watcher in sys.meta_path and _watcher.imported(_DYNAMO):
        from torch._dynamo import eval_frame, output_graph

        _watcher.watch(False)
        edit = Edit()
        edit.wrap(output_graph.OutputGraph, "call_user_compiler", _compile)
        _hooks.enter_context(edit)
        eval_frame.skip_code(
            op_interceptors.OpInterceptor.__call__.__code__
        )  # as it does the frame of the op
        eval_frame.skip_code(function_calls.apply.__code__)


def _hook_kernels(stack: ExitStack, interpret: bool) -> None:
    def observe() -> None:
        if watcher in sys.meta_path and watcher.imported("triton"):
            watcher.watch(False)
            launches.observe_real(edit := Edit())
            stack.enter_context(edit)

    stack.enter_context(function_calls.hooked())
    stack.enter_context(launches.listening(function_calls.on_launch))
    stack.enter_context(launches.listening(kernel_calls.on_launch))
    watcher = Watcher(lambda name: name == "triton", observe)
    if not interpret:
        stack.callback(watcher.watch, False)
        watcher.watch(True)
        observe()


def start(session: Session) -> Callable[[], None]:
    """Put the session in force, and return what ends it."""
    for outer in SESSIONS:
        outer.had_inner = True
    if not SESSIONS:
        edit = Edit()
        op_interceptors.install(edit, op_calls.on_call)
        _hooks.callback(op_interceptors.withdraw)
        _hooks.enter_context(edit)
        _hooks.callback(_watcher.watch, False)
        _watcher.watch(True)
        _hook_dynamo()
    op_interceptors.recall()
    SESSIONS.append(session)
    stack = ExitStack()
    stack.callback(_end, session)
    if session.sweeps:
        forking.stay_able()
        if sum(each.sweeps for each in SESSIONS) == 1:
            _hook_kernels(stack, session.interpret)
    if session.interpret:
        from ..triton.interpreter import interpreting

        stack.enter_context(interpreting())
    return stack.close


def _end(session: Session) -> None:
    if session in SESSIONS:
        SESSIONS.remove(session)
    if not SESSIONS:
        _hooks.close()


def _in_a_fork() -> None:
    """Resets the sessions.

    The worker of a check is not watched, and one of the program's has its own findings.
    """
    if is_checking():
        SESSIONS.clear()
    for session in SESSIONS:
        session.findings = Findings()


_watcher = Watcher(lambda name: name == _DYNAMO, _hook_dynamo)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_a_fork)
