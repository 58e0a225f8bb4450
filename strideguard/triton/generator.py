"""The emulated GPU's generator, from which kernels with dropout take a seed and an offset.

One generator serves both devices, so these are made from the state of the CPU's.
"""

from __future__ import annotations

import zlib
from typing import Any

import torch
from torch import Tensor

_REMEMBERED = 64


class _Generator:
    def __init__(self) -> None:
        self._states: dict[int, Tensor] = {}  # of the CPU's, by the offset that stands for each

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.default_generator, name)

    def get_offset(self) -> int:
        state = torch.default_generator.get_state()
        offset = zlib.crc32(state.numpy().tobytes()) >> 8 << 2
        self._states = dict([*self._states.items(), (offset, state)][-_REMEMBERED:])
        return offset

    def set_offset(self, offset: int) -> None:
        """Goes back to an offset that it has had, and for any other moves on."""
        if offset in self._states:
            torch.default_generator.set_state(self._states[offset])
        else:
            torch.rand((), device="cpu")

    def get_state(self) -> Tensor:
        numbers = self.initial_seed(), self.get_offset()
        return torch.tensor(numbers, dtype=torch.uint64, device="cpu").view(torch.uint8)

    def set_state(self, state: Tensor) -> None:
        seed, offset = state.view(torch.uint64).tolist()
        if seed != self.initial_seed():
            self.manual_seed(seed)
        self.set_offset(offset)


class Generators(tuple[_Generator, ...]):
    """Stands for `torch.cuda.default_generators`. What goes through them all finds none."""

    def __init__(self) -> None:
        self._generator = _Generator()

    def __getitem__(self, device: Any) -> Any:
        return self._generator
