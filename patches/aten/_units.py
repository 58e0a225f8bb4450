"""Gives the fake of an elementwise op or a reshape eager's very strides.

Those of dimensions of size 1 move no element, but later ops pick their memory format by them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...base.examples import example
from ...base.layouts import agree, as_reshaped, is_strided, may_overlap
from ...base.operators import per_op
from ._iterator import elementwise_strides
from ._layouts import Call

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.stack.default)


@per_op
def _is_elementwise(op: Any) -> bool:
    return (
        torch.Tag.pointwise in getattr(op, "tags", ())
        and op.namespace == "aten"
        and not op._schema.is_mutable
        and op is not aten.clone.default
    )


def _is_upcast(op: Any, args: Any) -> bool:
    """The fake casts its operands first, which makes a broadcast dense.

    Eager does not for half types, nor on CUDA for mixed ones, except in `where`.
    """
    tensors = [arg for arg in args if is_strided(arg) and arg.dim()]
    dtypes = {tensor.dtype for tensor in tensors}
    floats = {dtype for dtype in dtypes if dtype.is_floating_point}
    is_mixed = len(dtypes) > 1 and tensors[0].is_cuda and op is not aten.where.self
    is_half = floats in ({torch.float16}, {torch.bfloat16})
    return (is_half or is_mixed) and any(map(may_overlap, tensors))


def _elementwise(op: Any, call: Call, result: Tensor) -> Tensor:
    sizes, inputs = example(result.shape), call.tensors
    if not inputs or not all(is_strided(t) and t.dim() <= len(sizes) for t in inputs):
        return result
    strides = elementwise_strides(inputs, result, call.with_scalar)
    ours, theirs = example(strides), example(result.stride())
    if ours == theirs or not (agree(sizes, ours, theirs) or _is_upcast(op, call.tensors)):
        return result
    return result.new_empty_strided(result.shape, strides)


def _is_symbolic(size: int | torch.SymInt) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _reshaped(op: Any, call: Call, result: Tensor) -> Tensor:
    """The fake may keep the strides that the source had for them."""
    source, symbolic = call.tensors[0], [n for n in result.shape if _is_symbolic(n)]
    if 1 in example(symbolic):  # 1 in this example only
        return result
    if op is aten.stack.default:  # a reshape of a `cat`, unless the new dimension is the last
        if call.named.get("dim", 0) in (-1, source.dim()):
            return result
        source = result
    strides = as_reshaped(result.shape, result.stride(), source.stride(-1) if source.dim() else 1)
    if example(strides) == example(result.stride()):
        return result
    return source.as_strided(result.shape, strides, result.storage_offset())


def with_eagers_unit_strides(mode: Any, op: Any, args: Any, kwargs: Any, result: Any) -> Any:
    reshapes = op in _RESHAPES
    if not (reshapes or _is_elementwise(op)) or not is_strided(result) or result.dim() < 2:
        return result
    sizes = example(result.shape)
    if 0 in sizes or not (
        (1 in sizes and len(sizes) > 2) or (not reshapes and _is_upcast(op, args))
    ):
        return result
    call = Call(op, args, kwargs)
    with mode:
        return _reshaped(op, call, result) if reshapes else _elementwise(op, call, result)
