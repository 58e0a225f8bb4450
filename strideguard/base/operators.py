"""What an op's name and schema say of it and of its arguments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

_TORCHS = frozenset({"aten", "prim", "prims", "profiler", "inductor"})
T = TypeVar("T")


def per_op(fact: Callable[[Any], T]) -> Callable[[Any], T]:
    """Caches it by the op's identity: an op's hash is a Python call, and every traced op asks."""
    known: dict[int, tuple[T, Any]] = {}

    def cached(op: Any) -> T:
        try:
            return known[id(op)][0]
        except KeyError:
            pass
        return known.setdefault(id(op), (fact(op), op))[0]

    return cached


def is_custom_namespace(namespace: str) -> bool:
    return namespace not in _TORCHS and "c10d" not in namespace


def is_custom(op: object) -> bool:
    """Whether it is an op that a user or a library defined, and not torch."""
    return isinstance(op, OpOverload) and is_custom_namespace(op.namespace)


@per_op
def _names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def named_arguments(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    return dict(zip(_names(op), args, strict=False), **kwargs)


@per_op
def written_arguments(op: OpOverload) -> frozenset[str]:
    arguments = op._schema.arguments
    return frozenset(a.name for a in arguments if a.alias_info and a.alias_info.is_write)


def written_values(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """What the call passes for those arguments, with lists flattened."""
    named = named_arguments(op, args, kwargs)
    return tree_leaves([named.get(name) for name in written_arguments(op)])
