"""What a check gives back: the faults, what was checked, and what was not."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sized
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from ...base.formats import channels_last_order
from ...base.layouts import agree, dense

FORMAT = 1
KINDS = ("values", "gradient", "mutation", "strides", "aliasing", "fake", "crash", "hang")
YOUR_FAKE, YOUR_KERNEL, TORCH = "your fake", "your kernel", "torch"


@dataclass(frozen=True)
class Layout:
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int = 0

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Layout:
        return cls(tuple(tensor.shape), tuple(tensor.stride()), int(tensor.storage_offset()))

    @classmethod
    def from_dict(cls, data: dict[str, Any] | None) -> Layout | None:
        return data and cls(tuple(data["size"]), tuple(data["stride"]), data["offset"])  # type: ignore[return-value]

    def agrees_with(self, other: Layout) -> bool:
        return self.size == other.size and agree(self.size, self.stride, other.stride)

    def in_words(self) -> str:
        size, rank = self.size, len(self.size)
        dims = [d for d in range(rank) if size[d] > 1 and self.stride[d]]
        order = sorted(dims, key=lambda d: -self.stride[d])
        if order == dims:
            words = "row-major"
        elif rank > 2 and order == [d for d in channels_last_order(rank) if d in dims]:
            words = "channels-last"
        elif order == dims[::-1]:
            words = "column-major"
        else:
            words = f"dimensions {', '.join(map(str, order))} from the outside in"
        tight = dense(size, order)
        if any(self.stride[d] < tight[d] for d in dims):
            return f"{words}, overlapping"
        if any(n > 1 and not s for n, s in zip(size, self.stride, strict=True)):
            return f"{words}, broadcast"
        if any(self.stride[d] > tight[d] for d in dims):
            return f"{words}, with gaps"
        return "contiguous" if order == dims else words

    def __str__(self) -> str:
        offset = f", offset {self.offset}" if self.offset else ""
        return f"size {self.size}, strides {self.stride}{offset}: {self.in_words()}"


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

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Fault:
        layouts = {side: Layout.from_dict(data[side]) for side in ("eager", "traced", "compiled")}
        return cls(**{**data, **layouts})

    def __str__(self) -> str:
        others = len(self.seen_with) - 3
        rows = {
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
    not_checked: list[str] = field(default_factory=list)
    interpreted: bool = False

    @property
    def ok(self) -> bool:
        """No fault was found, and something was checked."""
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


def brief(error: BaseException) -> str:
    """An exception on one line, without torch's advice on how to debug it."""
    text = re.split(r"\n\n|This error most often|\(unhinted:", str(error).strip())[0]
    return f"{type(error).__name__}: {' '.join(text.split())[:300]}".removesuffix(": ")


def note(report: Report, text: str) -> None:
    if text not in report.not_checked:
        report.not_checked.append(text)


def add(report: Report, fault: Fault, seen_with: str) -> None:
    """Add the fault, or count it to an earlier one of the same kind in the same place."""

    def key(f: Fault) -> tuple[Any, ...]:
        return f.kind, f.op, f.argument, f.source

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
