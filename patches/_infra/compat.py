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


def control_flow_operands(node: torch.fx.Node) -> list[Any]:
    """The tensors that a branching node hands to its subgraphs; none for any other node."""
    branching = [getattr(torch.ops.higher_order, name, None) for name in ("cond", "switch")]
    return list(node.args[-1]) if node.op == "call_function" and node.target in branching else []


def call_with_known(function: Callable[..., Any], *args: Any, **optional: Any) -> Any:
    """Call `function` with those of the keyword arguments that this version of it takes."""
    known = inspect.signature(function).parameters
    return function(*args, **{key: value for key, value in optional.items() if key in known})
