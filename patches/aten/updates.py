"""Which tensors a call writes to, as functionalization sees it."""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._pytree import tree_leaves

BASE = "_strideguard_base"  # aten.unfold_write sets it on each view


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


def base_of(tensor: FunctionalTensor) -> FunctionalTensor:
    """Autograd's `_base` misses views that the trace has, such as the one that ends a matmul."""
    base = getattr(tensor, BASE, tensor)
    return base if torch._C._is_alias_of(base.elem, tensor.elem) else tensor
