"""Whether a reshape or a `contiguous()` returns a view, by the sizes at run time."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

Answer = bool | Tensor


def _equal(a: Any, b: Any, device: torch.device) -> Answer:
    if statically_known_true(a == b) or statically_known_true(a != b):
        return statically_known_true(a == b)
    return torch.scalar_tensor(a - b, dtype=torch.int64, device=device) == 0


def _any(answers: Iterable[Answer]) -> Answer:
    unknown: list[Answer] = [each for each in answers if each is not False]
    return any(each is True for each in unknown) or functools.reduce(
        operator.or_, unknown or [False]
    )


def _all(answers: Iterable[Answer]) -> Answer:
    unknown: list[Answer] = [each for each in answers if each is not True]
    return all(each is not False for each in unknown) and functools.reduce(
        operator.and_, unknown or [True]
    )


def has_strides(x: Tensor, strides: Sequence[Any]) -> Answer:
    equal = functools.partial(_equal, device=x.device)
    dims = zip(x.shape, x.stride(), strides, strict=True)
    return _all(_any([equal(size, 1), equal(have, want)]) for size, have, want in dims)


def is_viewable(x: Tensor, shape: Sequence[Any]) -> Answer:
    """So if each dimension runs on from the next one over 1, or ends where one of `shape` does."""
    equal = functools.partial(_equal, device=x.device)
    sizes, strides = x.shape, x.stride()
    ends = [math.prod(shape[dim:]) for dim in range(1, len(shape) + 1)]

    def runs_on(dim: int, inner: int) -> Answer:
        is_next = [equal(size, 1) for size in sizes[dim + 1 : inner]]
        is_longer = equal(sizes[inner], 1)
        is_longer = not is_longer if isinstance(is_longer, bool) else ~is_longer
        return _all([*is_next, is_longer, equal(strides[dim], sizes[inner] * strides[inner])])

    return _all(
        _any(
            [
                equal(sizes[dim], 1),
                *(equal(math.prod(sizes[dim + 1 :]), end) for end in ends),
                *(runs_on(dim, inner) for inner in range(dim + 1, x.dim())),
            ]
        )
        for dim in range(x.dim() - 1)
    )
