"""`scaled_dot_product_attention` fails to trace on features that lie a data-dependent length apart.

That is the layout of a convolution's result, transposed. ATen picks its kernel by asking whether
the last stride is 1. Here such an operand is copied first, as the kernel that eager picks does too.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...base import record
from ...base.edit import Edit, Function
from ...base.examples import is_unbacked
from ...base.layouts import is_strided
from .._infra.composite import wrap_composite

_OP = torch.ops.aten.scaled_dot_product_attention.default


def _is_apart(x: Any) -> bool:
    return is_strided(x) and is_unbacked(x.stride()[-1:])


def _attention(original: Function, /, *args: Any, **kwargs: Any) -> Tensor:
    if not any(map(_is_apart, args[:3])):
        return original(*args, **kwargs)
    record.note_traced("conv.matmul", _OP, "is handed its features innermost", copies=True)
    plain = torch.contiguous_format
    operands = [x.clone(memory_format=plain) if _is_apart(x) else x for x in args[:3]]
    return original(*operands, *args[3:], **kwargs).contiguous()


def install(edit: Edit) -> None:
    wrap_composite(edit, _OP, _attention)
