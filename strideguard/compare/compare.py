"""The one comparison: takes each value of a run down the rules, and then down the doubts."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ..report.reasons import Note, Reason
from ..report.report import Fault
from . import doubts, rules
from .distance import Gap
from .evidence import Evidence, Proven
from .layouts import layout_faults
from .runner import Runner
from .runs import Key, Run
from .verdict import Bound, Outcome, Verdict

EXACT = "exact"  # in place of a rule, for sizes, dtypes, plain results, NaNs and infinities
_MOST_NAMES = 3
Verdicts = dict[Key, Verdict]


@dataclass
class Comparison:
    verdicts: Verdicts = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    doubtful: dict[str, Fault] = field(default_factory=dict)  # how each inconclusive one differs

    def inconclusive(self, doubt: doubts.Doubt | None = None) -> list[str]:
        """Returns the names of the values that are, for that doubt or for any."""
        return [
            name
            for (_, name), verdict in self.verdicts.items()
            if verdict.outcome is Outcome.INCONCLUSIVE
            if doubt is None or verdict.rule == doubt.__name__
        ]

    @property
    def notes(self) -> list[Note]:
        found = ((self.inconclusive(doubt), words) for doubt, words in doubts.DOUBTS.items())
        texts = (f"{', '.join(names[:_MOST_NAMES])}, {words}" for names, words in found if names)
        return [Note(Reason.INCONCLUSIVE, text) for text in texts]


def _non_finite_agree(evidence: Evidence, key: Key, gap: Gap) -> bool:
    """Whether NaNs and infinities lie as in eager, unless that alone has overflowed."""
    if gap.non_finite_agree():
        return True
    exact = evidence.value(key, evidence.wider()[0])
    return exact is not None and gap.non_finite_agree(exact, evidence.coarsest)


def _remember(evidence: Evidence, key: Key, gap: Gap, rule: rules.Rule) -> None:
    is_by_runs = rule in (rules.fused, rules.wider) and gap.want.is_floating_point()
    if evidence.proven is None or not (evidence.has_halves and is_by_runs):
        return
    if not gap.huge and max(gap.relative) <= evidence.coarsest:
        evidence.proven[key] = gap.relative


def _passes(evidence: Evidence, rule: rules.Rule, key: Key, gap: Gap, verdicts: Verdicts) -> bool:
    """Applies the rule, and keeps the bound that has come closest to holding as the verdict's."""
    for bound in rule(evidence, key, gap):
        closest = verdicts[key].bound
        if bound.holds or closest is None or closest.holds or bound.excess < closest.excess:
            verdicts[key] = Verdict(Outcome.DIFFERENT, rule.__name__, bound)
        if bound.holds:
            _remember(evidence, key, gap, rule)
            return True
    return False


def _judge(evidence: Evidence, gaps: dict[Key, Gap], verdicts: Verdicts) -> None:
    """Applies one rule after another to all values, so that later runs have fewer to compute.

    The huge elements of those that pass then go the same way.
    """
    huge: dict[Key, Gap] = {}
    for rule in rules.RULES:
        for key, gap in list(gaps.items()):
            if not _passes(evidence, rule, key, gap, verdicts):
                continue
            del gaps[key]
            if not _non_finite_agree(evidence, key, gap):
                verdicts[key] = Verdict(Outcome.DIFFERENT, EXACT, Bound("element", math.inf, 0))
            elif part := gap.huge_part():
                huge[key] = part
            else:
                verdicts[key] = verdicts[key]._replace(outcome=Outcome.EQUAL)
                evidence.settle(key)
    if huge:
        _judge(evidence, huge, verdicts)


def _fault(evidence: Evidence, key: Key, gap: Gap | None, verdict: Verdict) -> Fault:
    kind, name = key
    if gap is None:
        how = f"is {evidence.got.plain[name]!r}, in eager {evidence.want.plain[name]!r}"
    else:
        how = gap.in_words(evidence.tolerance(key))
    fault = Fault(kind, f"{name} {how}", argument=name, rule=verdict.rule)
    if bound := verdict.bound:
        fault.measure, fault.allowed = bound.measure, bound.allowed
        fault.distance = bound.distance if math.isfinite(bound.distance) else None
    return fault


def compare(
    runner: Runner,
    want: Run,
    got: Run,
    ignore: Collection[Any] = (),
    proven: Proven | None = None,
    uses_up: bool = False,
) -> Comparison:
    """Compares `got` with eager's run `want`, for which the runner makes further runs.

    `ignore` holds kinds of faults, and keys of values. `proven` is shared by one graph's calls.
    If it `uses_up` the gradients in `want`, it needs less memory.
    """
    evidence, result = Evidence(runner, want, got, proven, uses_up), Comparison()
    keys = [key for key in want.values if key[0] not in ignore and key not in ignore]
    missing = [key for key in keys if key not in got.values]
    missing += [("values", name) for name in want.plain if name not in got.plain]
    result.faults += [Fault(kind, f"{name} is missing") for kind, name in missing]
    gaps = {key: Gap(got.values[key], want.values[key]) for key in keys if key in got.values}
    plain = [("values", n) for n, value in want.plain.items() if got.plain.get(n, value) != value]
    verdicts = result.verdicts
    verdicts.update(dict.fromkeys([*gaps, *plain], Verdict(Outcome.DIFFERENT, EXACT, None)))
    evidence.in_doubt.update(verdicts)
    _judge(evidence, {key: gaps.pop(key) for key in [*gaps] if gaps[key].is_alike}, verdicts)
    for key in [key for key in verdicts if key in evidence.in_doubt]:
        gap = Gap(got.values[key], want.values[key]) if key in want.values else None
        fault, alike = _fault(evidence, key, gap, verdicts[key]), None if key in gaps else gap
        if doubt := next((d for d in doubts.DOUBTS if d(evidence, key, alike)), None):
            verdicts[key] = Verdict(Outcome.INCONCLUSIVE, doubt.__name__, verdicts[key].bound)
            result.doubtful[key[1]] = fault
        else:
            result.faults.append(fault)
    result.faults += [fault for fault in layout_faults(want, got) if fault.kind not in ignore]
    return result
