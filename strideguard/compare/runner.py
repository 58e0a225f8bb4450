"""What a comparison needs of the thing that it compares: a function, a graph or an op."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..tensors.variation import Variation
from .runs import Run


class Facts(NamedTuple):
    """Of one call."""

    inputs: Sequence[Tensor]
    dtypes: Collection[torch.dtype]  # all that it computes in
    hidden: Collection[torch.dtype] = ()  # those that any value may have been rounded to unseen
    can_fuse: bool = False  # eager can round as fused code does
    can_retry: bool = False  # the code under test may run again
    may_call_empty: bool = False
    samples: int = 6  # the most runs that one rule may make, to meet an uneven rounding
    reseeds: int = 1  # the ways that there are to give it other random numbers


class Runner(Protocol):
    @property
    def facts(self) -> Facts: ...

    def eager(self, vary: Variation) -> Run:
        """Runs the reference. Raises Unchecked if the program cannot be varied in that way."""

    def tested(self, vary: Variation) -> Run:
        """Runs the code under test again, if `facts.can_retry`."""

    def draw_alike(self) -> bool:
        """Whether both sides are known to draw the same random numbers."""
