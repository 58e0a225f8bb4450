"""The record of actions: what each patch did, to which op, at which line of the user's.

Only what a patch changes is written here, so a program that needs nothing pays nothing. The record
is kept whether or not anyone listens, because it is cached with the graph for a later run that may.
"""

from __future__ import annotations

import logging
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch._guards import TracingContext
from torch.fx import Node
from torch.fx.traceback import get_current_meta

from . import lines

_log = logging.getLogger("strideguard")


class Action(NamedTuple):
    patch: str
    op: str
    source: str  # file:line
    what: str

    def __str__(self) -> str:
        return f"{self.source}: {self.patch} on {self.op}: {self.what}"


class Record:
    """That of one compile, from Dynamo to the code for backward."""

    def __init__(self) -> None:
        self.actions: dict[Action, None] = {}
        self.checks: dict[Action, None] = {}  # what generated code does only if it has to
        self.stack_traces: list[str | None] = []  # of the nodes that Inductor was handed


class _Thread(threading.local):
    in_inductor = False
    muted = False


thread = _Thread()
moved: dict[Action, Action] = {}  # checks in cached code, whose line has since moved
_listeners: list[Callable[[Action], None]] = []
_check_listeners: list[Callable[[Action], None]] = []
_fired: set[Action] = set()


def current() -> Record:
    context = TracingContext.try_get()
    return Record() if context is None else vars(context).setdefault("strideguard", Record())


def line_in(stack_trace: str | None) -> str | None:
    """The user's line or, if all of the program is torch's or ours, the innermost one."""
    frames = lines.frames_in(stack_trace)
    return lines.first_of_user(frames) or next((f"{file}:{n}" for file, n in frames), None)


def _line_being_traced() -> str | None:
    """None while one of Inductor's passes computes fakes again, or traces a pattern."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    node = dynamo.get_current_node() if dynamo else None
    found = line_in((node.meta if node else get_current_meta()).get("stack_trace"))
    compiling = thread.in_inductor or torch._guards.CompileContext.try_get()
    return found if found or compiling else lines.here()


def is_program() -> bool:
    """Whether the op that is being traced is one of the program's."""
    return not thread.muted and _line_being_traced() is not None


def line_of(node: Node | None = None) -> str:
    """A node that a pass has put in has no line, and takes a neighbour's."""
    neighbours = [node, *node.users, *node.all_input_nodes] if node else []
    found = next(filter(None, (line_in(n.meta.get("stack_trace")) for n in neighbours)), None)
    frames = ((f.filename, f.lineno or 0) for f in reversed(TracingContext.extract_stack()))
    return found or _line_being_traced() or lines.first_of_user(frames) or lines.here() or "?:0"


def name_of(op: object) -> str:
    op = op.target if isinstance(op, Node) else op
    return str(op) if isinstance(op, torch._ops.OperatorBase) else getattr(op, "__name__", str(op))


def cost(copies: bool) -> str:
    return "costs a copy" if copies else "no copy"


def action(patch: str, op: object, what: str, at: Node | None = None) -> Action:
    """`op` is an operator, a name or a node. The line is that of `at`, or else of `op`."""
    return Action(patch, name_of(op), line_of(at or (op if isinstance(op, Node) else None)), what)


def add(done: Action) -> None:
    actions = current().actions
    if done not in actions and not thread.muted:
        actions[done] = None
        _log.info("%s", done)
        for listener in _listeners:
            listener(done)


def note(patch: str, op: object, what: str, copies: bool = False, at: Node | None = None) -> None:
    add(action(patch, op, f"{what}; {cost(copies)}", at))


def note_traced(patch: str, op: object, what: str, copies: bool = False) -> None:
    """As `note`, from code that also runs on other ops than the program's."""
    if is_program():
        note(patch, op, what, copies)


def add_check(check: Action) -> None:
    current().checks[check] = None
    for listener in _check_listeners:
        listener(check)


def fired(*fields: str) -> None:
    """Generated code calls this when one of its checks has had to act."""
    done = moved.get(Action(*fields), Action(*fields))
    if done not in _fired and _log.isEnabledFor(logging.INFO):
        _fired.add(done)
        _log.info("%s", done)
    for listener in _listeners:
        listener(done)


@contextmanager
def muted() -> Iterator[None]:
    before, thread.muted = thread.muted, True
    try:
        yield
    finally:
        thread.muted = before


@contextmanager
def listening(checks: bool = False) -> Iterator[list[Action]]:
    """The actions, or the checks, of this thread and of backward, which may run on another."""
    heard: list[Action] = []
    listeners, own = _check_listeners if checks else _listeners, threading.get_ident()

    def hear(done: Action) -> None:
        ours = threading.get_ident() == own or torch._C._current_graph_task_id() != -1
        if ours and done not in heard:
            heard.append(done)

    listeners.append(hear)
    try:
        yield heard
    finally:
        listeners.remove(hear)
