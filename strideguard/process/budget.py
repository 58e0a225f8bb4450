"""The time that interpreted kernels may still take."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .errors import Unchecked

ELEMENTS_A_SECOND = 2**20  # about what the interpreter gets through


class OverBudget(Unchecked):
    pass


@dataclass
class _Budget:
    seconds: float
    deadline: float


_budgets = [_Budget(math.inf, math.inf)]


@contextmanager
def of(seconds: float) -> Iterator[None]:
    """Gives the block so many seconds.

    The time of the block is not charged to a budget around it.
    """
    start = time.monotonic()
    _budgets.append(_Budget(seconds, start + seconds))
    try:
        yield
    finally:
        _budgets.pop()
        _budgets[-1].deadline += time.monotonic() - start


def has_time(seconds: float = 0) -> bool:
    return time.monotonic() + seconds <= _budgets[-1].deadline


def need_time(what: str, seconds: float = 0) -> None:
    if not has_time(seconds):
        allowed = _budgets[-1].seconds
        raise OverBudget(f"{what} would overrun the interpreter's budget of {allowed:g} s")


def need_elements(count: int) -> None:
    allowed = _budgets[-1].seconds
    if count > allowed * ELEMENTS_A_SECOND:
        raise OverBudget(
            f"a tensor of {count:,} elements is too big for the interpreter's budget of "
            f"{allowed:g} s, which allows {int(allowed * ELEMENTS_A_SECOND):,}"
        )
