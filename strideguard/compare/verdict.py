"""What a comparison says of one value."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Outcome(enum.Enum):
    EQUAL = enum.auto()
    DIFFERENT = enum.auto()
    INCONCLUSIVE = enum.auto()  # it differs, but eager is not sure of it either


class Bound(NamedTuple):
    """A distance from eager's value, relative to that, and how much of it a rule allows."""

    measure: str  # one of `report.MEASURES`
    distance: float
    allowed: float

    @property
    def holds(self) -> bool:
        return self.distance <= self.allowed

    @property
    def excess(self) -> float:
        """The distance in units of the allowed one."""
        return (
            self.distance / self.allowed if self.allowed else float("inf" if self.distance else 0)
        )


class Verdict(NamedTuple):
    outcome: Outcome
    rule: str  # for a value that is different, the one that came closest to passing it
    bound: Bound | None  # None if the two are not tensors of one size and dtype
