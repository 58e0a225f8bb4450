"""An op's arguments, by what its schema says of them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch._ops import OpOverload


def named_arguments(
    op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    names = (argument.name for argument in op._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


@functools.cache
def written_arguments(op: OpOverload) -> frozenset[str]:
    arguments = op._schema.arguments
    return frozenset(a.name for a in arguments if a.alias_info and a.alias_info.is_write)
