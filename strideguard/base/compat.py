"""Where the private APIs of torch versions differ. Each difference is found by probing."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode


def clear_fake_cache() -> None:
    FakeTensorMode.cache_clear()


def backed_hints(shape_env: Any) -> dict[Any, Any]:
    """The example value of each symbol that has one."""
    if hasattr(shape_env, "backed_var_to_val"):
        return shape_env.backed_var_to_val
    return shape_env.var_to_val


def hint_methods(sizevars: Any) -> tuple[list[str], list[str]]:
    """The methods that give the hint of one size, and of many, and raise for an unbacked one."""
    one = ["guarding_hint_or_throw", "size_hint_or_throw"]
    many = ["guarding_hints_or_throw", "size_hints_or_throw", "size_hints"]
    return [n for n in one if hasattr(sizevars, n)], [n for n in many if hasattr(sizevars, n)]


def call_with_known(function: Callable[..., Any], *args: Any, **optional: Any) -> Any:
    """Call `function` with those of the keyword arguments that this version of it takes."""
    known = inspect.signature(function).parameters
    return function(*args, **{key: value for key, value in optional.items() if key in known})


def branching_ops() -> list[Any]:
    """Each takes its operands last."""
    found = (getattr(torch.ops.higher_order, name, None) for name in ("cond", "switch"))
    return [op for op in found if op is not None]


def fake_rule_of(op: Any) -> tuple[Any, Any]:
    """The table that holds a higher-order op's fake rule, and its key there."""
    registered = torch._higher_order_ops.utils.registered_hop_fake_fns
    return (registered, op) if op in registered else (op.python_key_table, FakeTensorMode)
