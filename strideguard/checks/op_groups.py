"""Orders a sweep whose steps change several arguments at once, and finds the guilty ones.

Steps that have passed together have each passed. Otherwise each is made on its own: at once after
a fault, and at the end if the call was refused.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

from ..replay.op_plan import Plan, Step
from ..tensors.derived import BY_ORDINARINESS
from .op_trials import Result


class Made(NamedTuple):
    step: Step
    result: Result


def _rarity(step: Step) -> int:
    return BY_ORDINARINESS.index(step.layout)


class Groups:
    def __init__(self, plan: Plan, make: Callable[[Sequence[Step]], Iterator[Made]]) -> None:
        """`make` yields each step with its result, up to one that is the last."""
        self._make, self._waiting = make, deque(plan.steps)
        self._apart = [*plan.last_steps]  # to be made on their own, at the end
        self._held: list[Made] = []  # yielded at the end, the most ordinary layout first

    @property
    def _may_go_on(self) -> bool:
        return not (self._held and self._held[-1].result.is_last)

    def __iter__(self) -> Iterator[Made]:
        while self._waiting and self._may_go_on:
            if faulty := (yield from self._until_a_group_fails()):
                yield from self._split(faulty)
        if self._may_go_on:
            self._held += self._make(sorted(self._apart, key=_rarity))
        yield from sorted(self._held, key=lambda made: (made.result.is_last, _rarity(made.step)))

    def _until_a_group_fails(self) -> Generator[Made, None, Made | None]:
        for made in self._make([*self._waiting]):
            self._waiting.popleft()
            step, result = made
            if result.is_last:
                self._held.append(made)
            elif not step.together:
                yield made
            elif result.faults:
                return made
            elif result.checked:
                yield from (Made(each, result) for each in step.together)
            else:
                self._apart += step.together
        return None

    def _split(self, faulty: Made) -> Iterator[Made]:
        """If no time is left to find the guilty arguments, the fault stands for every one."""
        found = list(self._make(faulty.step.together))
        self._held += found
        guilty = {made.step.argument for made in found if made.result.faults}
        if found[-1].result.is_last and not guilty:
            yield faulty
        self._set_apart(guilty)

    def _set_apart(self, guilty: set[str]) -> None:
        """These arguments take no part in later groups, which they would spoil."""
        groups = [each.together or (each,) for each in self._waiting]
        self._apart += [each for group in groups for each in group if each.argument in guilty]
        rests = ([each for each in group if each.argument not in guilty] for group in groups)
        self._waiting = deque(map(Step.joined, filter(None, rests)))
