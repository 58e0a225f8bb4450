"""What a check gives back: the faults, what was checked, and what was not."""

from __future__ import annotations

import json
import os
from collections.abc import Sized
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..tensors.layout import Layout
from .reasons import Note

FORMAT = 1
KINDS = ("values", "gradient", "mutation", "strides", "aliasing", "fake", "crash", "hang")
YOUR_FAKE, YOUR_KERNEL, TORCH = "your fake", "your kernel", "torch"
# How a distance from eager's value is taken. Each is relative to that value.
MEASURES = {
    "element": "in one element",
    "worst": "at the worst element",
    "average": "on average",
    "norm": "in the norm",
    "share": "of the elements",
}


class Identity(NamedTuple):
    kind: str
    op: str | None
    argument: str | None
    source: str | None


@dataclass
class Fault:
    """One way in which the program, or an op, does not do what eager does."""

    kind: str  # one of KINDS
    message: str
    op: str | None = None
    argument: str | None = None
    source: str | None = None  # file:line
    eager: Layout | None = None
    traced: Layout | None = None
    compiled: Layout | None = None
    owner: str = TORCH
    cured_by: str | None = None
    fix: str | None = None
    seen_with: list[str] = field(default_factory=list)
    repro: str | None = field(default=None, repr=False)
    via: str | None = None  # an op that this one calls, and without whose fault it has none
    rule: str | None = None  # of a wrong value: the one that came closest to passing it
    measure: str | None = None  # one of MEASURES
    distance: float | None = None  # None if it is infinite
    allowed: float | None = None
    layout: str | None = None  # the first that has shown it, by its name

    @property
    def identity(self) -> Identity:
        """What makes two faults one finding. A wrong fake is one, wherever its op is called."""
        source = None if self.kind == "fake" else self.source
        return Identity(self.kind, self.op, self.argument, source)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Fault:
        layouts = {side: Layout.from_dict(data[side]) for side in ("eager", "traced", "compiled")}
        return cls(**{**data, **layouts})

    def with_verdict_of(self, other: Fault) -> Fault:
        names = ("rule", "measure", "distance", "allowed")
        return replace(self, **{name: getattr(other, name) for name in names})

    def _distance_in_words(self) -> str | None:
        if self.measure is None:
            return None
        distance = "infinite" if self.distance is None else f"{self.distance:.3g}"
        return (
            f"{distance} {MEASURES[self.measure]}; the rule {self.rule} allows {self.allowed:.3g}"
        )

    def __str__(self) -> str:
        others = len(self.seen_with) - 3
        rows = {
            "distance": self._distance_in_words(),
            "op": self.op,
            "argument": self.argument,
            "at": self.source,
            "via": self.via,
            "eager": self.eager,
            "traced": self.traced,
            "compiled": self.compiled,
            "seen with": "; ".join(self.seen_with[:3]) + (f"; {others} more" if others > 0 else ""),
            "fault of": self.owner,
            "patch": self.cured_by and f"{self.cured_by} cures it",
            "fix": self.fix,
        }
        lines = [f"  {name + ':':11}{value}" for name, value in rows.items() if value]
        return "\n".join([f"{self.kind}: {self.message}", *lines])


@dataclass
class Report:
    """The outcome of `check` or `check_op`."""

    subject: str
    faults: list[Fault] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    not_checked: list[Note] = field(default_factory=list)
    interpreted: bool = False

    @property
    def ok(self) -> bool:
        """Whether no fault was found, and something was checked."""
        return bool(self.checked) and not self.faults

    def to_json(self) -> str:
        head = {"format": FORMAT, "torch": torch.__version__, "ok": self.ok}
        return json.dumps({**head, **asdict(self)}, indent=2)

    def write_repro(self, path: str | os.PathLike[str]) -> None:
        """Write a standalone script that shows the first fault that has one."""
        script = next((fault.repro for fault in self.faults if fault.repro), None)
        if script is None:
            raise ValueError(f"the report on {self.subject} has no fault with a repro")
        Path(path).write_text(script, encoding="utf-8")

    def __str__(self) -> str:
        if self.faults or self.checked:
            verdict = count(self.faults, "fault") if self.faults else "no fault"
            verdict += f" in {count(self.checked, 'check')}"
        else:
            verdict = "nothing was checked"
        if self.interpreted:
            verdict += " (Triton kernels were interpreted on the CPU)"
        notes = "\n".join(f"not checked: {note}" for note in self.not_checked)
        parts = [f"{self.subject}: {verdict}", *map(str, self.faults), notes]
        return "\n\n".join(filter(None, parts))


class LayoutError(AssertionError):
    """A check found a fault, or could check nothing. `.report` has the details."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report


def count(things: Sized | int, noun: str) -> str:
    n = things if isinstance(things, int) else len(things)
    return f"{n} {noun}{'' if n == 1 else 's'}"


def note(report: Report, gap: Note) -> None:
    if gap not in report.not_checked:
        report.not_checked.append(gap)


def add(report: Report, fault: Fault, seen_with: str) -> None:
    """Add the fault, or count it to an earlier one of the same kind in the same place."""

    def key(f: Fault) -> Identity:
        return f.identity._replace(source=f.source)

    known = next((f for f in report.faults if key(f) == key(fault)), None)
    if known is None:
        report.faults.append(known := fault)
    if seen_with not in known.seen_with:
        known.seen_with.append(seen_with)


def conclude(report: Report, raise_exception: bool) -> Report:
    __tracebackhide__ = True
    if raise_exception and not report.ok:
        raise LayoutError(report)
    return report
