"""Moves a few elements of a product by one step of its half type, as another order of adding does.

All that is computed from it then rounds another way.
"""

from __future__ import annotations

import re
from typing import Any

import torch

from ..base.layouts import is_strided
from .storage import storage_id
from .subclasses import parts

PRODUCT = re.compile(
    r"(Tensor\.)?(linear|(add|b|baddb)?mm|(__)?matmul(__)?|einsum|conv(_transpose)?\dd"
    r"|(scaled_dot_product|flex)_attention|multi_head_attention_forward)"
)
# Primes, which match no row. Two steps in 29 elements are just less than rounding's own error.
_SPARSE, _DENSE = 4099, 29


def is_half(value: Any) -> bool:
    return is_strided(value) and value.is_floating_point() and value.itemsize == 2


def _storages(tree: Any) -> set[int]:
    return {storage_id(t) for t in parts(tree) if is_strided(t)}


def perturb_product(seed: int, product: Any, *operands: Any) -> None:
    """Moves some elements in place, and unseen by autograd. Seed 0 moves the fewest."""
    period, given = _DENSE if seed else _SPARSE, _storages(operands)
    for tensor in filter(is_half, parts(product)):
        if (storage := tensor.untyped_storage())._cdata not in given:  # `einsum` can give a view
            memory = tensor.new_empty(0).set_(storage)
            step = 0.75 * torch.finfo(tensor.dtype).eps
            memory[seed::period].mul_(1 + step)
            memory[seed + period // 2 :: period].mul_(1 - step)
