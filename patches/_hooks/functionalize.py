"""In-place updates as functionalization sees them: what a call writes to, and through which views.

Autograd's `_base` misses views that the trace has, such as the one that ends a matmul, so each
view is told here where it came from.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.utils._pytree import tree_leaves

from .._infra.edit import Edit, Function

_ORIGIN = "_strideguard_origin"


class _Origin(NamedTuple):
    base: FunctionalTensor
    steps: tuple[Any, ...]


def updated_by(op: Any, args: Any, kwargs: Any) -> list[FunctionalTensor]:
    """The arguments whose elements, not whose sizes or strides, a built-in op changes."""
    if getattr(op, "namespace", None) != "aten" or not op._schema.is_mutable:
        return []
    if torch.Tag.inplace_view in op.tags:
        return []
    written = [
        args[position] if position < len(args) else (kwargs or {}).get(argument.name)
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, FunctionalTensor)]


def value_of(tensor: FunctionalTensor) -> torch.Tensor:
    torch._sync(tensor)
    return torch._from_functional_tensor(tensor.elem)


def set_value(tensor: FunctionalTensor, value: torch.Tensor) -> None:
    """From now on the tensor stands for `value`, and its base and other views follow."""
    torch._functionalize_replace(tensor.elem, value)
    torch._functionalize_commit_update(tensor.elem)
    torch._sync(tensor)


def _origin(tensor: FunctionalTensor) -> _Origin:
    origin = getattr(tensor, _ORIGIN, None)
    if origin and torch._C._is_alias_of(origin.base.elem, tensor.elem):  # not so after `set_`
        return origin
    return _Origin(tensor, ())


def base_of(tensor: FunctionalTensor) -> FunctionalTensor:
    return _origin(tensor).base


def steps_to(tensor: FunctionalTensor) -> tuple[Any, ...]:
    """The view ops that lead from its base to the tensor."""
    return _origin(tensor).steps


def _dispatch(
    original: Function, self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    result = original(self, func, types, args, kwargs)
    is_view = getattr(func, "is_view", False) or func is torch.ops.aten._unsafe_view.default
    if is_view and isinstance(args[0], FunctionalTensor):
        base, steps = _origin(args[0])
        for view in tree_leaves(result):
            if isinstance(view, FunctionalTensor) and view is not base:
                setattr(view, _ORIGIN, _Origin(base, (*steps, func)))
    return result


def install(edit: Edit) -> None:
    edit.need(torch, "_functionalize_replace", "_functionalize_commit_update", "_sync")
    edit.wrap(FunctionalTensorMode, "__torch_dispatch__", _dispatch)
