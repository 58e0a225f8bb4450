"""Tells the user's code from torch's, which has to know that there is no GPU."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

_KNOWING = ("torch", "strideguard")
_MISSING = object()


def is_users() -> bool:
    """Whether the function that asks this was called by the user's code."""
    if torch.compiler.is_dynamo_compiling():
        return True
    module = sys._getframe(2).f_globals.get("__name__") or ""
    return module.partition(".")[0] not in _KNOWING or module.startswith("torch.testing.")


def put(stack: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Sets an attribute until the stack closes.

    Unlike an `Edit`, it leaves no frame of its own for Dynamo to trace.
    """
    before = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    if before is _MISSING:
        stack.callback(delattr, owner, name)
    else:
        stack.callback(setattr, owner, name, before)


def for_users(stack: ExitStack, owner: Any, name: str, answer: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        return (answer if is_users() else original)(*args, **kwargs)

    put(stack, owner, name, either)
