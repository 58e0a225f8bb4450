"""Hooks into torch for as long as any session lasts. It imports the checks when they are due."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import ExitStack

from ..activation.importhook import Watcher
from ..base.edit import Edit
from ..intercept import aoti, dynamo, frames, functions, op_interceptors, standalone
from ..process import forking
from ..process.busy import is_checking
from ..report.findings import Findings
from ..triton import launches
from . import function_calls, kernel_calls, op_calls, wrapper_calls
from .listener import LISTENER
from .session import SESSIONS, Session, guarding

_hooks = ExitStack()


def _once_imported(stack: ExitStack, module: str, install: Callable[[Edit], None]) -> None:
    """Has the edit made as soon as the module is there, and held until the stack is closed."""

    def look() -> None:
        if watcher in sys.meta_path and watcher.imported(module):
            watcher.watch(False)
            with guarding(f"what goes through {module}"):
                install(edit := Edit())
                stack.enter_context(edit)

    watcher = Watcher(lambda name: name == module, look)
    stack.callback(watcher.watch, False)
    watcher.watch(True)
    look()


def _hook_dynamo(edit: Edit) -> None:
    from torch._dynamo import eval_frame

    dynamo.install(edit, LISTENER)
    # As it does the frame of the op.
    eval_frame.skip_code(op_interceptors.OpInterceptor.__call__.__code__)
    eval_frame.skip_code(function_calls.apply.__code__)


def _hook_compilers() -> None:
    packages = aoti.Packages(LISTENER)
    hooks: list[tuple[str, Callable[[Edit], None]]] = [
        (dynamo.MODULE, _hook_dynamo),
        (dynamo.MODULE, lambda edit: frames.install(edit, _hooks, LISTENER)),
        (dynamo.AHEAD_OF_TIME, lambda edit: dynamo.install_ahead_of_time(edit, LISTENER)),
        (standalone.MODULE, lambda edit: standalone.install(edit, LISTENER)),
        (aoti.BUILDER, packages.install_builder),
        (aoti.LOADER, packages.install_loader),
    ]
    for module, install in hooks:
        _once_imported(_hooks, module, install)


def _hook_kernels(stack: ExitStack, interpret: bool) -> None:
    stack.enter_context(functions.applied_by(function_calls.apply))
    stack.enter_context(launches.listening(function_calls.on_launch))
    stack.enter_context(launches.listening(wrapper_calls.on_launch))
    stack.enter_context(launches.listening(kernel_calls.on_launch))
    if not interpret:
        _once_imported(stack, "triton", launches.observe_real)


def start(session: Session) -> Callable[[], None]:
    """Puts the session in force, and returns what ends it."""
    for outer in SESSIONS:
        outer.had_inner = True
    SESSIONS.append(session)
    stack = ExitStack()
    stack.callback(_end, session)
    if len(SESSIONS) == 1:
        edit = Edit()
        op_interceptors.install(edit, op_calls.on_call)
        _hooks.callback(op_interceptors.withdraw)
        _hooks.enter_context(edit)
        _hook_compilers()
    op_interceptors.recall()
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
        session.findings, session.diagnoses = Findings(), []


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_a_fork)
