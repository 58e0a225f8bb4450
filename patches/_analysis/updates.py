"""In-place updates as functionalization sees them: what a call writes to, and through which views.

Autograd's `_base` misses views that the trace has, such as the one that ends a matmul, so each
view is told here where it came from.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._pytree import tree_leaves

from ...base.layouts import is_strided, same_place
from ...base.operators import named_arguments, per_op, written_arguments
from .traits import Trait, has

_ORIGIN, _UPDATED, _VIEWED = "_strideguard_origin", "_strideguard_updated", "_strideguard_viewed"


class Step(NamedTuple):
    """One call of a view op."""

    op: OpOverload
    args: Sequence[Any]  # after the tensor
    kwargs: Mapping[str, Any]
    piece: int  # which of its results

    def again(self, tensor: torch.Tensor) -> torch.Tensor:
        return tree_leaves(self.op(tensor, *self.args, **self.kwargs))[self.piece]


def replayed(steps: Sequence[Step], tensor: torch.Tensor) -> torch.Tensor:
    for step in steps:
        tensor = step.again(tensor)
    return tensor


class _Origin(NamedTuple):
    base: FunctionalTensor
    steps: tuple[Step, ...]


@per_op
def _updates_elements(op: Any) -> bool:
    return (
        has(op, Trait.WRITES) and op.namespace == "aten" and torch.Tag.inplace_view not in op.tags
    )


def updated_by(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[FunctionalTensor]:
    """The arguments whose elements, not whose sizes or strides, a built-in op changes."""
    if not _updates_elements(op):
        return []
    named = named_arguments(op, args, kwargs)
    written = (value for name, value in named.items() if name in written_arguments(op))
    lists = (value if isinstance(value, (list, tuple)) else [value] for value in written)
    return [x for each in lists for x in each if isinstance(x, FunctionalTensor)]


def value_of(tensor: FunctionalTensor) -> torch.Tensor:
    torch._sync(tensor)
    return torch._from_functional_tensor(tensor.elem)


def value_before_update(tensor: FunctionalTensor) -> torch.Tensor:
    value = value_of(tensor)
    if is_strided(value) and hasattr(value, "fake_mode"):
        setattr(value.untyped_storage(), _UPDATED, True)
    return value


def was_updated(fake: Any) -> bool:
    """Whether the program has called an in-place op on this value, or on a view of it."""
    return is_strided(fake) and hasattr(fake.untyped_storage(), _UPDATED)


def set_value(tensor: FunctionalTensor, value: torch.Tensor) -> None:
    """From now on the tensor stands for `value`, and its base and other views follow."""
    torch._functionalize_replace(tensor.elem, value)
    torch._functionalize_commit_update(tensor.elem)
    torch._sync(tensor)


def _origin(tensor: FunctionalTensor) -> _Origin:
    origin = getattr(tensor, _ORIGIN, None)
    is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
    if origin and is_alias(origin.base.elem, tensor.elem):  # not so after `set_`
        return origin
    return _Origin(tensor, ())


def base_of(tensor: FunctionalTensor) -> FunctionalTensor:
    return _origin(tensor).base


def steps_to(tensor: FunctionalTensor) -> tuple[Step, ...]:
    """The view ops that lead from its base to the tensor."""
    return _origin(tensor).steps


def has_views(tensor: FunctionalTensor) -> bool:
    """Whether it is a view, or one has been taken of it."""
    return hasattr(base_of(tensor), _VIEWED)


def steps_still_hold(tensor: FunctionalTensor) -> bool:
    """Not so once an op like `t_` has changed a view."""
    with disable_proxy_modes_tracing():
        view = replayed(steps_to(tensor), base_of(tensor))
    return same_place(view, tensor)


def track_views(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
    if has(op, Trait.VIEW) and isinstance(args[0], FunctionalTensor):
        base, steps = _origin(args[0])
        setattr(base, _VIEWED, True)
        for piece, view in enumerate(result if isinstance(result, (list, tuple)) else [result]):
            if isinstance(view, FunctionalTensor) and view is not base:
                setattr(view, _ORIGIN, _Origin(base, (*steps, Step(op, args[1:], kwargs, piece))))
