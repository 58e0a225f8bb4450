"""Sees the calls of a function that Dynamo has traced whole, and can call its Python too.

The function's compiled code is put behind a small one with the same signature, which hands on
each call. That is done only for a function that could run again without a trace in the program.
"""

from __future__ import annotations

import inspect
import re
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch

from ..base.edit import Edit, Function, hide_from_dynamo
from .graphs import Interposer, Listener

_HANDLER = "strideguard's handler"  # a constant in the small function, until that takes its place
_ASKS = ("is_compiling", "is_dynamo_compiling", "is_exporting")
_SAME_EITHER_WAY = re.compile(r"torch\.(nn|_functorch|autograd|amp|utils)\b")  # by the module
_OBSTACLE = "_strideguard_obstacle"  # an attribute of a trace


class FrameCall(NamedTuple):
    scope: Any  # a function that has the globals and the closure
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    compiled: CodeType
    python: CodeType

    def run(self, code: CodeType) -> Any:
        """Runs one of the two. Dynamo does not trace it."""
        function = FunctionType(code, self.scope.__globals__, closure=self.scope.__closure__)
        return function(*self.args, **self.kwargs)


class _Traced(NamedTuple):
    code: CodeType
    interposer: Callable[[], Interposer | None]  # a weak reference
    obstacle: str | None


class _Thread(threading.local):
    latest: _Traced | None = None  # from the graph's compile until Dynamo has the function's code


_thread = _Thread()


def note_trace(trace: Any, interposer: Interposer | None, is_split: bool = False) -> None:
    """`trace` is Dynamo's `OutputGraph`, which forgets all this once the graph is compiled."""
    _thread.latest = None
    if interposer:
        code = trace.root_tx.f_code
        _thread.latest = _Traced(code, weakref.ref(interposer), _obstacle(trace, code, is_split))


def _has_side_effects(trace: Any) -> bool:
    from torch._dynamo.variables import base

    effects, config = trace.side_effects, torch._dynamo.config
    of_the_programs = (base.AttributeMutationExisting, base.ValueMutationExisting)
    changed = any(
        isinstance(each.mutation_type, of_the_programs) for each in effects._get_modified_vars()
    )
    unlogged = [getattr(config, name, ()) for name in dir(config) if name.startswith("ignore_log")]
    logs = trace.root_tx.debug_locals or any(unlogged)
    return bool(changed or effects.tensor_hooks or trace.random_calls or logs)


def _obstacle(trace: Any, code: CodeType, is_split: bool) -> str | None:
    """Returns why the function may not, or cannot, be run beside its compiled code."""
    from torch._dynamo import convert_frame, resume_execution

    is_resumed = code.co_name.startswith(resume_execution.TORCH_DYNAMO_RESUME_IN_PREFIX)
    if trace.compile_subgraph_reason.graph_break or is_resumed or is_split:
        return "it is more than one graph"
    if _has_side_effects(trace):
        return "it has side effects, which would happen again"
    if trace.package is not None or len(convert_frame._bytecode_hooks) > 1:
        return "another tool holds its compiled code"
    return getattr(trace, _OBSTACLE, None)


def _source_like(code: CodeType) -> str:
    """Returns a function with the same parameters and cells, inside one that has its closure."""
    names = iter(code.co_varnames)
    positional = [next(names) for _ in range(code.co_argcount)]
    keywords = [next(names) for _ in range(code.co_kwonlyargcount)]
    more = [f"*{next(names)}"] if code.co_flags & inspect.CO_VARARGS else []
    rest = [f"**{next(names)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    parameters = positional + (more or ["*"] * bool(keywords)) + keywords + rest
    if code.co_posonlyargcount:
        parameters.insert(code.co_posonlyargcount, "/")

    def listed(items: Any) -> str:
        return "".join(f"{item}, " for item in items)

    closure, cells = listed(code.co_freevars), listed(code.co_cellvars)
    args = listed(positional + more)
    kwargs = listed([f"{name!r}: {name}" for name in keywords] + rest)
    call = f"{_HANDLER!r}.__call__(lambda: [{closure}], ({args}), {{{kwargs}}})"
    # On one line, which tracebacks take for the function's first.
    inner = f"def inner({listed(parameters)}): return {call}; [{cells}] = lambda: [{cells}]"
    return f"def outer({closure}):\n    {inner}"


def _inner_code(code: CodeType) -> CodeType:
    return next(each for each in code.co_consts if isinstance(each, CodeType))


def _handing_on(python: CodeType, compiled: CodeType, on_call: Callable[..., Any]) -> CodeType:
    def handler(scope: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return on_call(FrameCall(scope, args, kwargs, compiled, python))

    hide_from_dynamo(handler)
    code = _inner_code(_inner_code(compile(_source_like(python), python.co_filename, "exec")))
    if (code.co_freevars, code.co_cellvars) != (python.co_freevars, python.co_cellvars):
        raise ValueError(f"the cells of {python.co_name} are in another order")
    constants = tuple(handler if each == _HANDLER else each for each in code.co_consts)
    first = python.co_firstlineno
    return code.replace(co_consts=constants, co_name=python.co_name, co_firstlineno=first)


def install(edit: Edit, stack: ExitStack, listener: Listener) -> None:
    from torch._dynamo import convert_frame
    from torch._dynamo.variables import functions
    from torch._dynamo.variables.torch import TorchInGraphFunctionVariable

    def on_code(python: CodeType, compiled: CodeType) -> CodeType | None:
        traced, _thread.latest = _thread.latest, None
        if traced and traced.code is python and (interposer := traced.interposer()):
            where = f"{python.co_filename}:{python.co_firstlineno}"
            with listener.guarding(f"the Python at {where}"):
                on_call = listener.frame(interposer, where, traced.obstacle)
                return on_call and _handing_on(python, compiled, on_call)
        return None

    def call_function(original: Function, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        is_asked = getattr(self.value, "__name__", None) in _ASKS
        if is_asked and not _SAME_EITHER_WAY.match(str(tx.f_globals.get("__name__"))):
            setattr(tx.output, _OBSTACLE, "it asks whether it is being compiled")
        return original(self, tx, *args, **kwargs)

    def as_constant(original: Function, tx: Any, *args: Any, **kwargs: Any) -> Any:
        setattr(tx.output, _OBSTACLE, "it has a result taken as a constant")
        return original(tx, *args, **kwargs)

    edit.wrap(TorchInGraphFunctionVariable, "call_function", call_function)
    edit.wrap(functions, "invoke_and_store_as_constant", as_constant)
    stack.callback(convert_frame.register_bytecode_hook(on_code).remove)
