"""Finds offsets that are an index times a stride in 32 bits, and so wrap for a tensor of 2**31
elements. No test has one that large, so the values' history is followed in place of their size.
"""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from ..base import lines
from ..base.edit import Edit, Function
from .launches import Launch, Overflow
from .memory import extent_of

_TAG = "strideguard"
_KEEPING = ("splat", "broadcast", "expand_dims", "reshape", "int_cast", "idiv", "select")


class _Product(NamedTuple):
    factor: int
    line: str | None


# Of a value that grows with the problem, as a program's id or a loaded index does: the 32-bit
# products among its terms.
_History = frozenset[_Product]


def _history(value: Any) -> _History | None:
    return value.attr.get(_TAG) if isinstance(value, TensorHandle) else None


def _joined(values: Any) -> _History | None:
    known = [history for history in map(_history, values) if history is not None]
    return frozenset().union(*known) if known else None


def _tagged(result: Any, history: _History | None) -> Any:
    if history is not None and result.data.dtype.kind in "iu":
        result.set_attr(_TAG, history)
    return result


def _index(original: Function, builder: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _tagged(original(builder, *args, **kwargs), frozenset())


def _keeping(original: Function, builder: Any, /, *args: Any) -> Any:
    return _tagged(original(builder, *args), _joined(args))


def _binary(original: Function, builder: Any, left: Any, right: Any, op: Any, /) -> Any:
    result, history = original(builder, left, right, op), _joined((left, right))
    if history is None or op not in (np.add, np.subtract, np.multiply):
        return result  # a remainder, for one, is bounded
    factors = [each.data for each in (left, right) if _history(each) is None]
    if op is np.multiply and factors and (factors[0] == (factor := int(factors[0].flat[0]))).all():
        totals = [factor, *(each.factor * factor for each in history)]
        is_narrow, line = result.data.itemsize <= 4, lines.here()
        history = frozenset(_Product(total, line) for total in totals if is_narrow)
    return _tagged(result, history)


def _address(launch: Launch, original: Function, builder: Any, pointer: Any, offset: Any, /) -> Any:
    name = getattr(extent_of(pointer), "name", "")
    strides = launch.layouts[name].stride if name in launch.layouts else ()
    outer = sorted(zip(strides, range(len(strides)), strict=True))[1:][-2:]
    for product, (stride, dim) in itertools.product(_history(offset) or (), outer):
        if product.factor == stride > 1:
            launch.overflows.setdefault(product.line, Overflow(name, dim, stride))
    return original(builder, pointer, offset)


def following(launch: Launch) -> Edit:
    """Returns an edit under which the interpreter adds to the launch's `overflows`."""
    edit = Edit()
    for name in ("create_get_program_id", "create_masked_load"):
        edit.wrap(InterpreterBuilder, name, _index)
    for name in _KEEPING:
        edit.wrap(InterpreterBuilder, f"create_{name}", _keeping)
    edit.wrap(InterpreterBuilder, "binary_op", _binary)
    edit.wrap(InterpreterBuilder, "create_addptr", functools.partial(_address, launch))
    return edit
