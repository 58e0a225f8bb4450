"""What a session is to check, and what it has found."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from ..tensors import derived
from .reasons import Note
from .report import Fault, Report

NAMES = ("ops", "functions", "wrappers", "kernels", "tried", "arguments")


@dataclasses.dataclass(frozen=True)
class Options:
    ops: bool = True
    compiled: bool = True
    layouts: str | Sequence[str] = "all"
    op_calls: int = 10  # distinct calls of each op
    compiled_calls: int = 3  # first calls of each graph
    sampled: bool = False  # and some later ones
    int32: bool = False  # an offset that would overflow is a fault, and not advice
    timeout: float = 60.0
    budget: float = math.inf  # seconds, for a test that interprets kernels and for each sweep

    def __post_init__(self) -> None:
        derived.choose(self.layouts)


@dataclasses.dataclass
class Findings:
    """What one stretch of a program has brought to light."""

    faults: list[Fault] = dataclasses.field(default_factory=list)
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    ops: set[str] = dataclasses.field(default_factory=set)
    functions: set[str] = dataclasses.field(default_factory=set)
    wrappers: set[str] = dataclasses.field(default_factory=set)
    kernels: set[str] = dataclasses.field(default_factory=set)
    tried: set[str] = dataclasses.field(default_factory=set)  # kernels, in other layouts
    advice: list[Fault] = dataclasses.field(default_factory=list)  # which fails nothing
    arguments: set[str] = dataclasses.field(default_factory=set)  # of swept calls: "op name"
    not_checked: list[Note] = dataclasses.field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.faults or self.not_checked or +self.counts)

    def distinct_faults(self) -> list[Fault]:
        """Returns one of each finding. Two faults can turn out to be one when blame has ended."""
        return list({fault.identity: fault for fault in reversed(self.faults)}.values())[::-1]

    def to_dict(self) -> dict[str, Any]:
        faults = [dataclasses.asdict(fault) for fault in self.distinct_faults()]
        return {
            **vars(self),
            "faults": faults,
            "advice": list(map(dataclasses.asdict, self.advice)),
            "counts": dict(self.counts),
            "not_checked": [gap.to_list() for gap in self.not_checked],
            **{name: sorted(getattr(self, name)) for name in NAMES},
        }

    def keep(self, report: Report) -> None:
        for gap in report.not_checked:
            self.note(gap.of(report.subject))
        known = {fault.identity for fault in self.faults}
        self.faults += [fault for fault in report.faults if fault.identity not in known]

    def note(self, gap: Note) -> None:
        if gap not in self.not_checked:
            self.not_checked.append(gap)
