"""`triton.language` as the interpreter needs it, for the length of one launch.

Triton works these changes out again for every call of a device function, and does not undo all of
them, after which it cannot compile. Here they are worked out once, and all are undone.
"""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from . import arithmetic, libdevice

_MISSING = object()
_Changes = dict[tuple[Any, str], Any]


def _put(changes: _Changes) -> _Changes:
    """Returns what undoes it."""
    before = {(owner, name): vars(owner).get(name, _MISSING) for owner, name in changes}
    for (owner, name), value in changes.items():
        if value is _MISSING:
            delattr(owner, name)
        else:
            setattr(owner, name, value)
    return before


def _tritons() -> _Changes:
    owners = [tl, tl.core, tl.math, *(v for v in vars(tl.core).values() if isinstance(v, type))]
    before = {owner: dict(vars(owner)) for owner in owners}
    interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    changes = {
        (owner, name): value
        for owner, old in before.items()
        for name, value in vars(owner).items()
        if old.get(name, _MISSING) is not value
    }
    _put({(owner, name): before[owner].get(name, _MISSING) for owner, name in changes})
    return changes


def as_tensor(value: Any) -> Any:
    """Returns a number as the compiler makes it a scalar. Anything else stays."""
    return interpreter.interpreter_semantic.to_tensor(value, False)


def loop(first: Any, end: Any = None, step: Any = None, *_: Any, **__: Any) -> Iterator[Any]:
    """Stands in for `range`.

    The variable of a loop that is not unrolled is a scalar of its bounds' type.
    """
    bounds = [
        0 if end is None else first,
        first if end is None else end,
        1 if step is None else step,
    ]
    bounds = [getattr(bound, "value", bound) for bound in bounds]
    dtypes = [bound.dtype for bound in bounds if isinstance(bound, tl.tensor)]
    is_long = any(dtype.primitive_bitwidth == 64 for dtype in dtypes)
    for index in range(*bounds):
        dtype = tl.int64 if is_long or abs(index) >= 2**31 else tl.int32
        yield interpreter.interpreter_semantic.scalar_constant(index, dtype)


def _method(function: Any) -> Any:
    return lambda *args, **kwargs: function(*args, **kwargs)


def _binary(*args: Any) -> Any:
    """Gives a comparison a boolean type. Triton's has its operands', and is broadcast as that."""
    result = interpreter.InterpreterBuilder.binary_op(interpreter.interpreter_builder, *args)
    if result.data.dtype == bool:
        result.dtype = tl.int1
    return result


@functools.cache
def _changes() -> _Changes:
    builder = interpreter.interpreter_builder
    methods = {n: f for n, f in vars(tl.tensor).items() if isinstance(f, JITFunction)}
    return {
        **(tritons := _tritons()),
        **arithmetic.shortened(tritons),
        **{(module, name): function for module, name, function in libdevice.functions()},
        **{(tl.tensor, name): _method(function) for name, function in methods.items()},
        # Some versions call int() on an array of one element, which NumPy refuses.
        (tl.tensor, "__index__"): lambda self: int(self.handle.data.item()),
        (tl.dtype, "value"): property(lambda self: self),  # compiled, it would be in a constexpr
        (builder, "binary_op"): _binary,
        (tl, "range"): loop,
        (tl.core, "range"): loop,
        # Each integer op would be done again in 64 bits, for an assertion that is switched off.
        (builder, "options"): dataclasses.replace(builder.options, sanitize_overflow=False),
    }


@functools.cache
def _by_identity() -> dict[int, Any]:
    modules = {key: new for key, new in _changes().items() if isinstance(key[0], types.ModuleType)}
    return {id(getattr(*key)): new for key, new in modules.items() if hasattr(*key)}


def stand_in(value: Any) -> Any:
    """Returns a stand-in for what a kernel's module has imported by name."""
    return _by_identity().get(id(value), value)


@contextmanager
def interpreted() -> Iterator[None]:
    _by_identity()  # while the originals are in place
    before = _put(_changes())
    try:
        yield
    finally:
        _put(before)
