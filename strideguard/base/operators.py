"""What an op's name and schema say of it and of its arguments."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

_TORCHS = frozenset({"aten", "prim", "prims", "profiler", "inductor"})


def is_custom_namespace(namespace: str) -> bool:
    return namespace not in _TORCHS and "c10d" not in namespace


def is_custom(op: object) -> bool:
    """Whether it is an op that a user or a library defined, and not torch."""
    return isinstance(op, OpOverload) and is_custom_namespace(op.namespace)


def named_arguments(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    names = (argument.name for argument in op._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


@functools.cache
def written_arguments(op: OpOverload) -> frozenset[str]:
    arguments = op._schema.arguments
    return frozenset(a.name for a in arguments if a.alias_info and a.alias_info.is_write)


def written_values(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """What the call passes for those arguments, with lists flattened."""
    named = named_arguments(op, args, kwargs)
    return tree_leaves([named.get(name) for name in written_arguments(op)])
