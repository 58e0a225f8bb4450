"""The random numbers of one op in Inductor's kernels, by Philox-4x32 (Salmon and others, 2011)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_WORD = 2**32 - 1
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_UNIT = 4.6566127342e-10  # just under 2**-31
_LEAST_RADIUS = 1e-7  # of Triton's Box-Muller transform


def _philox(counters: Tensor, key: tuple[int, int]) -> list[Tensor]:
    """Returns the four words of each block. The second and the fourth have bits above theirs."""
    zeros = torch.zeros_like(counters)
    a, b, c, d = counters, zeros, zeros, zeros
    for turn in range(10):
        low, high = (
            (word + turn * step) & _WORD for word, step in zip(key, _KEY_STEPS, strict=True)
        )
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a = (second >> 32).bitwise_xor_(b).bitwise_xor_(low).bitwise_and_(_WORD)
        c = (first >> 32).bitwise_xor_(d).bitwise_xor_(high).bitwise_and_(_WORD)
        b, d = second, first
    return [a, b, c, d]


class Stream(NamedTuple):
    """Triton keys with the whole seed, and C++ with its low word. They drop a bit differently."""

    seed: int
    length: int
    device: torch.device
    by_triton: bool
    is_packed: bool = False  # each block gives four floats in a row, as in a GPU's 1-d kernels

    def _each(self, numbers: Callable[..., list[Tensor]], dtype: torch.dtype) -> Tensor:
        """`numbers` makes a block's, of its words."""
        key = self.seed & _WORD, (self.seed >> 32) & _WORD if self.by_triton else 0
        width = 4 if self.is_packed else 1
        blocks = -(-self.length // width)
        result = torch.empty(blocks, width, dtype=dtype, device=self.device)
        step = 2**16 if self.device.type == "cpu" else 2**23  # to stay in the cache, or fill a GPU
        for start in range(0, blocks, step):
            counters = torch.arange(start, min(start + step, blocks), device=self.device)
            for n, each in enumerate(numbers(*_philox(counters, key))):
                result[start : start + step, n] = each
        return result.flatten()[: self.length]

    def _uniform(self, words: Tensor) -> Tensor:
        if self.by_triton:
            return torch.minimum(words := words & _WORD, _WORD - words).float() * _UNIT
        return (words & (_WORD >> 1)).float() * _UNIT

    def uniform(self) -> Tensor:
        def numbers(*words: Tensor) -> list[Tensor]:
            return list(map(self._uniform, words if self.is_packed else words[:1]))

        return self._each(numbers, torch.float32)

    def _normal(self, *words: Tensor) -> list[Tensor]:
        radius, angle = map(self._uniform, words)
        if self.by_triton:
            radius = radius.clamp(min=_LEAST_RADIUS)
        else:
            radius, angle = 1 - radius, 1 - angle
        radius, angle = (-2 * radius.double().log()).sqrt(), 2 * math.pi * angle.double()
        return [radius * angle.cos(), radius * angle.sin()]

    def normal(self) -> Tensor:
        def numbers(*words: Tensor) -> list[Tensor]:
            first = self._normal(*words[:2])
            return first + self._normal(*words[2:]) if self.is_packed else first[:1]

        return self._each(numbers, torch.float32)

    def integers(self, low: int, high: int) -> Tensor:
        span = high - low

        def numbers(first: Tensor, second: Tensor, *_: Tensor) -> list[Tensor]:
            """Takes the two words as one unsigned number. A negative int64 is 2**64 too low."""
            signed = first | (second << 32)
            return [(signed % span + (signed < 0) * (2**64 % span)) % span + low]

        return self._replace(is_packed=False)._each(numbers, torch.int64)
