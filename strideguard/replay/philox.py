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


def _philox(counters: Tensor, key: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Returns the first two words of each block."""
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
    return a, b & _WORD


class Stream(NamedTuple):
    """Triton keys with the whole seed, and C++ with its low word. They drop a bit differently."""

    seed: int
    length: int
    device: torch.device
    by_triton: bool

    def _each(self, number: Callable[[Tensor, Tensor], Tensor], dtype: torch.dtype) -> Tensor:
        key = self.seed & _WORD, (self.seed >> 32) & _WORD if self.by_triton else 0
        numbers = torch.empty(self.length, dtype=dtype, device=self.device)
        step = 2**16 if self.device.type == "cpu" else 2**23  # to stay in the cache, or fill a GPU
        for start in range(0, self.length, step):
            counters = torch.arange(start, min(start + step, self.length), device=self.device)
            numbers[start : start + step] = number(*_philox(counters, key))
        return numbers

    def _uniform(self, words: Tensor) -> Tensor:
        kept = torch.minimum(words, _WORD - words) if self.by_triton else words & (_WORD >> 1)
        return kept.float() * _UNIT

    def uniform(self) -> Tensor:
        return self._each(lambda first, _: self._uniform(first), torch.float32)

    def normal(self) -> Tensor:
        def number(*words: Tensor) -> Tensor:
            radius, angle = map(self._uniform, words)
            if self.by_triton:
                radius = radius.clamp(min=_LEAST_RADIUS)
            else:
                radius, angle = 1 - radius, 1 - angle
            return (-2 * radius.double().log()).sqrt() * (2 * math.pi * angle.double()).cos()

        return self._each(number, torch.float32)

    def integers(self, low: int, high: int) -> Tensor:
        span = high - low

        def number(first: Tensor, second: Tensor) -> Tensor:
            """Takes the two words as one unsigned number. A negative int64 is 2**64 too low."""
            signed = first | (second << 32)
            return (signed % span + (signed < 0) * (2**64 % span)) % span + low

        return self._each(number, torch.int64)
