"""Sees the calls of autograd functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd.function import Function, _SingleLevelFunction

APPLY = vars(torch._C._FunctionBase)["apply"]


@contextmanager
def applied_by(apply: Callable[..., Any]) -> Iterator[None]:
    """Has `apply(function, ...)` called in place of `APPLY`.

    That is below `Function.apply` where that is Python, so that one bound before now is seen too.
    """
    owner: Any = Function if vars(Function)["apply"] is APPLY else _SingleLevelFunction
    owner.apply = classmethod(apply)
    try:
        yield
    finally:
        if owner is Function:
            owner.apply = APPLY
        else:
            del owner.apply
