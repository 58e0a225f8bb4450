"""Finds the user's code behind an op."""

from __future__ import annotations

import ast
import functools
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..base.lines import first_of_user
from ..base.operators import is_custom

_PASSES_ALL_ON = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
_CPP = (".cpp", ".cc", ".cu")
_REGISTERS = re.compile(r"library|register_|\.(define|impl)\(|triton\.")


def of_function(function: Any) -> str | None:
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)
    return code and first_of_user([(code.co_filename, code.co_firstlineno)])


@contextmanager
def unprofiled() -> Iterator[None]:
    """Switches off the profile function that sees a library's calls, which is a `partial`."""
    profile = sys.getprofile()
    if is_ours := isinstance(profile, functools.partial):
        sys.setprofile(None)
    try:
        yield
    finally:
        if is_ours:
            sys.setprofile(profile)


@contextmanager
def entered() -> Iterator[list[str]]:
    """Yields a list that gets the first function of the user's which the block calls, past
    decorators.

    The dispatcher cannot be asked for a kernel that was registered from Python.
    """
    found: list[str] = []

    def on_event(frame: Any, event: str, _: Any) -> None:
        code = frame.f_code
        is_own = event == "call" and code.co_flags & _PASSES_ALL_ON != _PASSES_ALL_ON
        if is_own and (where := first_of_user([(code.co_filename, code.co_firstlineno)])):
            found.append(where)
            sys.setprofile(None)

    with unprofiled():
        if sys.getprofile() is None:
            sys.setprofile(on_event)
        try:
            yield found
        finally:
            if sys.getprofile() is on_event:
                sys.setprofile(None)


def registration_of(op: Any) -> str | None:
    """Returns where a kernel that is written in C++ was registered."""
    places = re.findall(
        r"(?:CPU|CUDA|\[alias\]): registered at (.+?):(\d+)", torch._C._dispatch_dump(op.name())
    )
    return next((f"{file}:{line}" for file, line in places if file.endswith(_CPP)), None)


def custom_ops(targets: list[Any]) -> list[Any]:
    """Returns the overloads of the custom ops among what a graph calls."""
    ops = list(targets)
    for packet in (t for t in targets if isinstance(t, torch._ops.OpOverloadPacket)):
        ops += [getattr(packet, name) for name in packet.overloads()]
    return list(dict.fromkeys(filter(is_custom, ops)))


def fake_of(op: Any) -> Any:
    """Returns the Python function that is the op's fake, if there is one."""
    definition = torch._library.custom_ops.OPDEFS.get(op.name())
    if definition is not None:
        return definition._abstract_fn
    kernel = torch._library.simple_registry.singleton.find(op.name()).fake_impl.kernel
    function = kernel and kernel.func
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function


def kernel_of(op: Any) -> Any:
    """Returns the Python function that is the op's kernel, if it was made with `custom_op`."""
    definition = torch._library.custom_ops.OPDEFS.get(op.name())
    return definition and definition._init_fn


def backward_of(op: Any) -> Any:
    definition = torch._library.custom_ops.OPDEFS.get(op.name())
    return definition and definition._backward_fn


@functools.lru_cache(maxsize=1)  # each repro of a sweep asks
def modules_of(op: Any) -> list[Any]:
    """Returns the modules whose import defines the op."""
    names = [getattr(f, "__module__", None) for f in (kernel_of(op), fake_of(op))]
    registered = torch._library.simple_registry.singleton.find(op.name()).fake_impl.kernel
    file = registered and registered.source.rpartition(":")[0]
    names += [
        n for n, m in list(sys.modules.items()) if file and vars(m or sys).get("__file__") == file
    ]
    found = [sys.modules[n] for n in dict.fromkeys([*names, op.namespace]) if n in sys.modules]
    return [module for module in found if module.__name__.partition(".")[0] != "torch"]


def definitions_in(script: str) -> list[ast.stmt]:
    """Returns what a script defines, without what it runs."""

    def defines(node: ast.stmt) -> bool:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            return not re.search("strideguard|__future__", ast.unparse(node))
        if isinstance(node, (ast.Assign, ast.Expr)):
            is_constant = isinstance(node.value, ast.Constant)
            return is_constant or bool(_REGISTERS.search(ast.unparse(node)))
        return isinstance(node, (ast.FunctionDef, ast.ClassDef))

    return list(filter(defines, ast.parse(script).body))
