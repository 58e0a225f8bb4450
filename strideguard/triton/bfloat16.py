"""bfloat16 for Triton's interpreter, which would compute with its bits as integers.

A value is held as a float32 and rounded to nearest even whenever an op makes one. It has its 16
bits only in memory and for a bitcast. So a dot or a reduction accumulates in float32.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from ..base.edit import Edit, Function

_UPPER = np.uint32(0xFFFF0000)


def _is_bf16(dtype: Any) -> bool:
    return dtype.scalar.name == "bf16"


def _rounded(data: Any) -> Any:
    wide = np.asarray(data, np.float32)
    bits = wide.view(np.uint32)
    nearest = (bits + (np.uint32(0x7FFF) + ((bits >> 16) & 1))) & _UPPER
    return np.where(np.isnan(wide), np.float32("nan"), nearest.view(np.float32))


def _bits(value: Any) -> Any:
    return TensorHandle((value.data.view(np.uint32) >> 16).astype(np.uint16), tl.uint16)


def _of_bits(bits: Any) -> Any:
    wide = bits.data.view(np.uint16).astype(np.uint32) << 16
    return TensorHandle(wide.view(np.float32), tl.bfloat16)


def _made(original: Function, self: Any, data: Any, dtype: Any, *args: Any, **kwargs: Any) -> None:
    if _is_bf16(dtype):
        original(self, _rounded(data), tl.float32, *args, **kwargs)
        self.dtype = dtype
    else:
        original(self, data, dtype, *args, **kwargs)


_numpy_types: dict[str, Any] = {"bf16": np.dtype(np.float32)}


def _numpy_type(original: Function, dtype: Any, /) -> Any:
    if (name := dtype.scalar.name) not in _numpy_types:
        _numpy_types[name] = original(dtype)
    return _numpy_types[name]


def _convert(original: Function, data: Any, source: Any, target: Any, rounding: Any, /) -> Any:
    if not (_is_bf16(source) or _is_bf16(target)):
        return original(data, source, target, rounding)
    if source.is_fp8():
        data = original(data, source, tl.float32, rounding).view(np.float32)
    wide = np.asarray(data, np.float32)
    if target.is_fp8():
        return original(wide, tl.float32, target, rounding)
    if _is_bf16(target) and rounding == interpreter._ir.ROUNDING_MODE.RTZ:
        return (wide.view(np.uint32) & _UPPER).view(np.float32)
    return wide.astype(interpreter._get_np_dtype(target))


def _load(
    original: Function, builder: Any, ptrs: Any, mask: Any, other: Any, /, *a: Any, **k: Any
) -> Any:
    if not _is_bf16(ptrs.get_element_ty()):
        return original(builder, ptrs, mask, other, *a, **k)
    words = TensorHandle(ptrs.data, tl.pointer_type(tl.uint16))
    return _of_bits(
        original(builder, words, mask, None if other is None else _bits(other), *a, **k)
    )


def _store(original: Function, builder: Any, ptrs: Any, value: Any, /, *a: Any, **k: Any) -> Any:
    return original(builder, ptrs, _bits(value) if _is_bf16(value.dtype) else value, *a, **k)


def _update(
    original: Function, builder: Any, op: Any, ptrs: Any, value: Any, mask: Any, /, *a: Any
) -> Any:
    if not _is_bf16(value.dtype):
        return original(builder, op, ptrs, value, mask, *a)
    if op != interpreter._ir.ATOMIC_OP.FADD:
        raise NotImplementedError("of the atomics, only atomic_add takes bfloat16")
    addresses, terms = ptrs.data.ravel(), value.data.ravel()
    before, waiting = np.zeros_like(terms), np.flatnonzero(mask.data)
    while len(waiting):  # each round adds one term to each address
        places, firsts = np.unique(addresses[waiting], return_index=True)
        lanes, every = waiting[firsts], np.ones(len(places), bool)
        words = interpreter._interpreter.load(
            places, every, np.zeros(len(places), np.uint16), np.dtype(np.uint16)
        )
        before[lanes] = _of_bits(TensorHandle(words, tl.uint16)).data
        sums = TensorHandle(before[lanes] + terms[lanes], tl.bfloat16)
        interpreter._interpreter.store(places, _bits(sums).data, every)
        waiting = np.delete(waiting, firsts)
    return TensorHandle(before.reshape(value.data.shape), tl.bfloat16)


def _bitcast(original: Function, builder: Any, value: Any, target: Any, /) -> Any:
    value = _bits(value) if _is_bf16(value.dtype) else value
    return _of_bits(value) if _is_bf16(target) else original(builder, value, target)


def _absolute(original: Function, builder: Any, value: Any, /) -> Any:
    return builder.unary_op(value, np.abs) if _is_bf16(value.dtype) else original(builder, value)


def install(edit: Edit) -> None:
    edit.wrap(TensorHandle, "__init__", _made)
    edit.wrap(interpreter, "_get_np_dtype", _numpy_type)
    edit.wrap(interpreter, "_convert_float", _convert)
    edit.wrap(InterpreterBuilder, "create_masked_load", _load)
    edit.wrap(InterpreterBuilder, "create_masked_store", _store)
    edit.wrap(InterpreterBuilder, "create_atomic_rmw", _update)
    edit.wrap(InterpreterBuilder, "create_bitcast", _bitcast)
    edit.wrap(InterpreterBuilder, "create_fabs", _absolute)
    edit.replace(InterpreterBuilder, "get_bf16", lambda _, x: TensorHandle([x], tl.bfloat16))
