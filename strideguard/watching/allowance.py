"""The time for sweeps of interpreted kernels, each layout of which costs another call."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

_FIRST_LAYOUTS = 8  # calls' time, in which a sweep makes its first layouts and confirms a fault
_SHARE = 0.5  # of the suite's own time, which leaves room for first sweeps within twice that time


class Allowance:
    """A kernel's first sweep is always made. Later ones may take a share of the suite's time."""

    def __init__(self) -> None:
        self._began, self._spent = time.monotonic(), 0.0
        self.tried: set[str] = set()  # the kernels that have had other layouts

    def seconds_for(self, kernels: Collection[str], call: float, budget: float) -> float:
        """Returns the time for a sweep of a call that has taken so many seconds, or 0 for none."""
        if not self.tried.issuperset(kernels):
            return max(budget, _FIRST_LAYOUTS * call)
        suites = time.monotonic() - self._began - self._spent
        seconds = min(budget, max(_SHARE * suites, budget) - self._spent)
        return seconds if seconds > _FIRST_LAYOUTS * call else 0

    @contextmanager
    def spending(self) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self._spent += time.monotonic() - start
