"""Sees a test's calls of a library's plain functions, which may go on to launch Triton kernels.

Such a function is registered nowhere, so its calls are seen by a profile function. That is off
while a kernel is interpreted, which is nearly all of the Python that such a test runs.
"""

from __future__ import annotations

import dis
import functools
import inspect
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CellType, CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from ..base import lines
from ..base.edit import hide_from_dynamo
from ..triton.launches import Launch, is_kernel

_TEST_MODULE = re.compile(r"(^|\.)(test_\w*|\w*_test|tests?|testing|conftest)(\.|$)")
_TEST_FOLDER = re.compile(r"[\\/]tests?[\\/][^\\/]*$")
_NO_PLAIN_CALL = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_PASSES_ALL_ON = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_SETTING_UP = re.compile(r"test|<|__(?!call__)|pytest_")  # by the function's name


class Entered(NamedTuple):
    """A call, as it begins."""

    function: FunctionType
    shown: FunctionType  # whose name and parameters it goes by: itself, or what it decorates
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


After = Callable[[set[str]], None]  # it is given the names of the kernels
# It can ask for the call. What it returns is called if that launches a kernel and returns.
OnCall = Callable[[Callable[[], Entered]], After | None]


def _has_kernels(scope: dict[str, Any]) -> bool:
    return any(map(is_kernel, list(scope.values())))


def _is_called_by_another(code: CodeType, scope: dict[str, Any]) -> bool:
    """Returns whether a function or method of the module, other than a test, names this one."""
    members = [
        vars(each).values() if issubclass(type(each), type) else [each] for each in scope.values()
    ]
    functions = (
        m.__func__ if issubclass(type(m), staticmethod) else m for each in members for m in each
    )
    return any(
        type(each) is FunctionType
        and each.__globals__ is scope
        and each.__code__ is not code
        and not each.__name__.startswith("test")
        and code.co_name in each.__code__.co_names
        for each in functions
    )


_packages: dict[CodeType, str | None] = {}


def _library_of(frame: FrameType) -> str | None:
    """Returns the package whose function this is.

    A test's module with kernels is a library too, but its inner helpers are not for callers.
    """
    code, module = frame.f_code, str(frame.f_globals.get("__name__"))
    if _SETTING_UP.match(code.co_name) or code.co_flags & _NO_PLAIN_CALL:
        return None
    if not lines.first_of_user([(code.co_filename, 0)]):
        return None
    is_of_tests = _TEST_MODULE.search(module) or _TEST_FOLDER.search(code.co_filename)
    scope = frame.f_globals
    if is_of_tests and (not _has_kernels(scope) or _is_called_by_another(code, scope)):
        return None
    return module.partition(".")[0]


def _entered(frame: FrameType) -> Entered:
    code, (names, more, options, values) = frame.f_code, inspect.getargvalues(frame)
    args = *(values[name] for name in names[: code.co_argcount]), *values.get(more or "", ())
    kwargs = {name: values[name] for name in names[code.co_argcount :]}
    function: Any = frame.f_globals.get(code.co_name)
    cells = tuple(CellType(values[name]) for name in code.co_freevars)
    if cells or getattr(function, "__code__", None) is not code:
        function = FunctionType(code, frame.f_globals, closure=cells)
    shown = function
    while shown.__code__.co_flags & _PASSES_ALL_ON == _PASSES_ALL_ON:
        held = (cell.cell_contents for cell in shown.__closure__ or ())
        inner = list(filter(inspect.isfunction, held))
        if len(inner) != 1 or inner[0] is shown:
            break
        (shown,) = inner
    return Entered(function, shown, args, kwargs | values.get(options or "", {}))


class _Open(NamedTuple):
    frame: FrameType
    after: After | None
    kernels: set[str]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.open: dict[str, _Open] = {}  # by package, the outermost call of its functions


_thread = _Thread()


def _has_returned(frame: FrameType) -> bool:
    """The event is the same for an exception."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def _on_event(on_call: OnCall, frame: FrameType, event: str, result: Any) -> None:
    if event == "call":
        if (code := frame.f_code) not in _packages:
            _packages[code] = _library_of(frame)
        if (package := _packages[code]) and package not in _thread.open:
            _thread.open[package] = _Open(frame, on_call(functools.partial(_entered, frame)), set())
    elif event == "return" and (package := _packages.get(frame.f_code)):
        call = _thread.open.get(package)
        if call and call.frame is frame:
            del _thread.open[package]
            if call.after and call.kernels and _has_returned(frame):
                call.after(call.kernels)


def note_launch(launch: Launch, others: tuple[CodeType, ...]) -> None:
    """Counts the launch for the outermost call of its kernel's package.

    It does not, inside one of the `others`, which have their own calls tried.
    """
    package = launch.module.partition(".")[0]
    if launch.module not in sys.modules:  # its source has been generated, by the innermost library
        package = next((each for each in reversed(_thread.open) if each in sys.modules), package)
    frame: FrameType | None = sys._getframe()
    while package in _thread.open and frame and frame.f_code not in others:
        frame = frame.f_back
    if package in _thread.open and frame is None:
        _thread.open[package].kernels.add(launch.name)


def are_seen() -> bool:
    return getattr(sys.getprofile(), "func", None) is _on_event


@contextmanager
def seen_by(on_call: OnCall) -> Iterator[bool]:
    """Yields whether calls on this thread can be seen, which another profiler prevents."""
    if sys.getprofile() is not None:
        yield False
        return
    hide_from_dynamo(_on_event)
    sys.setprofile(functools.partial(_on_event, on_call))
    try:
        yield True
    finally:
        sys.setprofile(None)
        _thread.open.clear()
