"""A short cut for the arithmetic of offsets and masks, which is most of what a kernel does.

Triton's interpreter spends far longer on the type of a result than on its values. So each
combination of operands goes its way once, and later ones get that type and NumPy's values.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_semantic

from ..base.edit import Function
from .memory import width_of

_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_COMPARISONS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or}
_INTEGERS, _FLOATS = {"int32", "int64", int}, {"fp32", float, int}
_EXACT = 2**24  # up to here, an int is the same in every type above


class _Known(NamedTuple):
    compute: Function
    attributes: dict[str, Any]  # of the result, but for its handle
    dtype: tl.dtype | None  # of its handle; None for a pointer's, which carries its tensor


def _kind(value: Any) -> Hashable:
    """Returns what the result's type depends on, or None for a value that takes the long way."""
    if type(value) is tl.tensor:
        handle = value.handle
        is_plain = type(handle) is TensorHandle and not handle.attr  # no overflow is followed
        return (value.type.name, handle.data.dtype, handle.data.shape) if is_plain else None
    is_number = type(value) is float or (type(value) is int and abs(value) <= _EXACT)
    return type(value).__name__ if is_number else None


def _values(operand: Any) -> Any:
    return operand.handle.data if type(operand) is tl.tensor else operand


def _formula(function: Function, left: Any, right: Any) -> Function | None:
    """Returns what computes the values, where NumPy promotes as Triton does."""
    types = [each.dtype.name if type(each) is tl.tensor else type(each) for each in (left, right)]
    if function is np.add and type(left) is tl.tensor and left.dtype.is_ptr():
        width = np.uint64(width_of(left.handle))
        is_offset = types[1] in _INTEGERS
        return (lambda a, b: a + np.asarray(b).astype(np.uint64) * width) if is_offset else None
    if function in _LOGIC.values():
        return function if types == ["int1", "int1"] else None
    is_float = "fp32" in types and _FLOATS.issuperset(types)
    return function if is_float or _INTEGERS.issuperset(types) else None


def _learnt(function: Function, left: Any, right: Any, result: Any) -> _Known | None:
    if (compute := _formula(function, left, right)) is None:
        return None
    ours, theirs = compute(_values(left), _values(right)), result.handle.data
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return None
    if not result.dtype.is_ptr():
        return _Known(compute, vars(tl.tensor(None, result.type)), result.handle.dtype)
    untagged = tl.pointer_type(result.dtype.element_ty, const=result.dtype.const)
    return _Known(compute, vars(tl.tensor(None, result.type.with_element_ty(untagged))), None)


def _shortened(method: Function, function: Function, is_reflected: bool) -> Function:
    known: dict[Hashable, _Known | None] = {}

    def operator(self: Any, other: Any, **options: Any) -> Any:
        plain = other.value if type(other) is tl.constexpr else other
        left, right = (plain, self) if is_reflected else (self, plain)
        if None in (key := (_kind(left), _kind(right))):
            return method(self, other, **options)
        if (way := known.get(key)) is None:
            result = method(self, other, **options)
            if key not in known:
                known[key] = _learnt(function, left, right, result)
            return result
        handle: Any = object.__new__(TensorHandle)
        result = object.__new__(tl.tensor)
        handle.data = way.compute(_values(left), _values(right))
        handle.dtype, handle.attr = way.dtype or left.handle.dtype, {}
        result.__dict__.update(way.attributes, handle=handle)
        return result

    return operator


def _broadcast(original: Function, left: Any, right: Any) -> Any:
    is_block = left.type.is_block()
    if is_block == right.type.is_block() and left.handle.data.shape == right.handle.data.shape:
        return left, right
    return original(left, right)


def shortened(changes: dict[tuple[Any, str], Any]) -> dict[tuple[Any, str], Any]:
    """Returns the operators of a tensor, for the interpreter's own among the `changes`."""
    broadcast = functools.partial(_broadcast, interpreter_semantic.broadcast_impl_value)
    found: dict[tuple[Any, str], Any] = {(interpreter_semantic, "broadcast_impl_value"): broadcast}
    for name, function in (_ARITHMETIC | _COMPARISONS | _LOGIC).items():
        for prefix in ("", "r") if name in _ARITHMETIC else ("",):
            key = tl.tensor, f"__{prefix}{name}__"
            if key in changes:
                found[key] = _shortened(changes[key], function, is_reflected=bool(prefix))
    return found
