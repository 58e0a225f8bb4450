"""Wraps an op that is decomposed above autograd, so that no fake rule or mode ever sees it."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch._C import DispatchKey

from ...base.edit import Edit, Function


def wrap_composite(edit: Edit, op: Any, wrapper: Function) -> None:
    """Only tracing uses these kernels: eager does not go through the Python dispatcher."""
    composite = DispatchKey.CompositeImplicitAutograd
    keys = op.py_kernels.keys() & {DispatchKey.Autograd, composite}
    for key in keys:
        edit.wrap(op.py_kernels, key, wrapper)
    if not keys and op.has_kernel_for_dispatch_key(composite):  # it decomposes in C++
        edit.fill(op.py_kernels, composite, wrapper, partial(op._op_dk, composite))
    edit.refresh(op._dispatch_cache.clear)
