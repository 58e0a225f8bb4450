"""A pool on a data-dependent length fails to trace.

Its fake guards on the sign of a remainder, to round down what Python has rounded down already, and
on the result not being empty. Eager raises for an empty one, so here that is asserted at run time.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import _meta_registrations

from ...base import record
from ...base.edit import Edit, Function
from ...base.examples import is_unbacked


def _div_rtn(original: Function, x: Any, y: Any) -> Any:
    return x // y if is_unbacked([x]) else original(x, y)


def _size(original: Function, *args: Any, **kwargs: Any) -> Any:
    size = original(*args, **kwargs)
    if is_unbacked([size]):
        torch._check(size >= 1, lambda: "the result of a pool would be empty")
        record.note_traced("conv.pools", "a pool", "takes a data-dependent length")
    return size


def install(edit: Edit) -> None:
    edit.wrap(_meta_registrations, "div_rtn", _div_rtn)
    edit.wrap(_meta_registrations, "pooling_output_shape", _size)
