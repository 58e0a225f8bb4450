"""The ways in which a run can differ from the plain one without being wrong."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

_PERIOD = 4099  # of a perturbation's factors: a prime, so that it matches no row


class Variation(NamedTuple):
    """Of a run, to learn how much its rounding is worth."""

    widen: torch.dtype | None = None  # what narrower floats become
    perturb: float = 0  # how far each value is moved, relative to itself; below 0, the other way
    seed: int = 0
    fused: bool = False  # products stay in half types, and what is between them is in float32
    fill: int | None = None  # the way in which `Uninitialized` fills memory that is not written
    reseed: int = 0  # from 1 on, the program draws other random numbers
    only: frozenset[tuple[str, str]] | None = None  # the values in doubt; it may leave out others

    def dtype_for(self, dtype: torch.dtype) -> torch.dtype:
        is_narrow = self.widen and dtype.is_floating_point and dtype.itemsize < self.widen.itemsize
        return self.widen if self.widen and is_narrow else dtype

    def perturbed(self, values: Tensor) -> Tensor:
        """Returns the values, moved a little.

        Whole numbers stay, since they may be masks or counts.
        """
        if not self.perturb:
            return values
        generator = torch.Generator(values.device).manual_seed(self.seed)
        wide = values.to(torch.promote_types(values.dtype, torch.float32))
        factors = wide.new_empty(_PERIOD).uniform_(-1, 1, generator=generator).mul_(self.perturb)
        moves, rest = wide.frac().ne_(0), len(wide) % _PERIOD
        moves[: len(wide) - rest].view(-1, _PERIOD).mul_(factors)
        moves[len(wide) - rest :].mul_(factors[:rest])
        return moves.add_(1).mul_(wide).to(values.dtype)


PLAIN = Variation()
