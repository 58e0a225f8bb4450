"""Rules that are for some ops only. Every traced op comes by a hook, and most need no rule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ...base.edit import Edit, Function, Rules
from ...base.operators import per_op
from .._analysis.traits import Trait, has

Test = Callable[[Any], object]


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
        rules = [rule for _, rule in self]
        self.for_op = per_op(lambda op: [rule.run for rule in rules if rule.is_for(op)])
