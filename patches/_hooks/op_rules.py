"""Rules that are for some ops only. Every traced op comes by a hook, and most need no rule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ...base.edit import Edit, Function, Rules
from .._analysis.traits import Trait, has

Test = Callable[[Any], object]
_MOST_OPS = 4096  # a test suite may define any number


class OpRule(NamedTuple):
    is_for: Test  # asked once for each op
    run: Function


def one_of(*ops: Any) -> Test:
    return ops.__contains__


def having(traits: Trait) -> Test:
    return lambda op: has(op, traits)


def any_op(op: Any) -> bool:
    return True


writes = having(Trait.WRITES)


class OpRules(Rules[OpRule]):
    def _set(self, entries: list[tuple[Edit, OpRule]]) -> None:
        super()._set(entries)
        self._by_op: dict[Any, list[Function]] = {}

    def for_op(self, op: Any) -> list[Function]:
        known = self._by_op  # another thread may change the rules
        if (found := known.get(op)) is None:
            found = [rule.run for _, rule in self if rule.is_for(op)]
            if len(known) < _MOST_OPS:
                known[op] = found
        return found
