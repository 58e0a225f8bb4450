"""The findings of a whole test run or program: as text, and as a JSON report."""

from __future__ import annotations

import collections
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..core.report import FORMAT, Fault, count
from .findings import Findings
from .known import KnownFailures

_MOST_REASONS = 3


def _without_backward(counts: Mapping[str, int]) -> list[str]:
    calls = counts.get("awaiting_backward", 0)
    return [f"the gradients of {count(calls, 'call')}, whose backward did not run"] * (calls > 0)


def one_line(findings: Findings) -> str:
    counts = findings.counts
    checked: list[Any] = [
        counts["compiled_calls"]
        and f"{count(counts['compiled_calls'], 'call')} of compiled graphs "
        f"({counts['backward_calls']} with backward)",
        counts["op_calls"]
        and f"the fakes of {count(counts['op_calls'], 'call')} "
        f"of {count(len(findings.ops), 'custom op')}",
    ]
    gaps = [*findings.not_checked, *_without_backward(counts)]
    if not any(checked) and not gaps:
        return "nothing was checked: no graph was compiled and called, and no custom op was called"
    gaps[_MOST_REASONS:] = [f"{len(gaps) - _MOST_REASONS} more"] * (len(gaps) > _MOST_REASONS)
    done = (
        f"checked {' and '.join(filter(None, checked))}" if any(checked) else "nothing was checked"
    )
    faults = f"{count(findings.faults, 'fault')}; " * (any(checked) or bool(findings.faults))
    left = f"not checked: {' | '.join(gaps)}" if gaps else "none was skipped"
    return " ".join(f"{faults}{done}; {left}".split())


class Summary:
    def __init__(self, known: KnownFailures, interpreted: bool = False) -> None:
        self.known, self.interpreted = known, interpreted
        self.faults: list[tuple[str, Fault]] = []  # each with the test that met it
        self.counts: collections.Counter[str] = collections.Counter()
        self.ops: set[str] = set()
        self.not_checked: dict[str, None] = {}

    def add(self, where: str, findings: dict[str, Any]) -> None:
        self.faults += [(where, Fault.from_dict(fault)) for fault in findings["faults"]]
        self.counts.update(findings["counts"])
        self.ops.update(findings["ops"])
        self.not_checked.update(dict.fromkeys(findings["not_checked"]))

    @property
    def _gaps(self) -> list[str]:
        return [*self.not_checked, *_without_backward(self.counts)]

    @property
    def has_new_faults(self) -> bool:
        return any(not self.known.reason_for(fault) for _, fault in self.faults)

    def lines(self, in_full: bool = False) -> list[str]:
        by_op: dict[str, dict[tuple[Any, ...], list[tuple[str, Fault]]]] = {}
        for where, fault in self.faults:
            groups = by_op.setdefault(fault.op or "compiled code", {})
            groups.setdefault((fault.kind, fault.argument), []).append((where, fault))
        lines = []
        for op, groups in sorted(by_op.items()):
            lines.append(op)
            for met in groups.values():
                where, fault = met[0]
                reason = self.known.reason_for(fault)
                if in_full and not reason:
                    lines += [f"  {line}" for line in str(fault).splitlines()]
                    continue
                others = len({test for test, _ in met}) - 1
                lines.append(f"  {fault.kind}: {fault.message}")
                lines.append(f"    {fault.argument}, at {fault.source}; fault of {fault.owner}")
                lines.append(f"    met in {where}" + (f" and {others} more" if others else ""))
                lines += [f"    known: {reason}"] if reason else []
        lines += [f"not checked: {text}" for text in self._gaps]
        distinct = [met[0][1] for groups in by_op.values() for met in groups.values()]
        known = sum(bool(self.known.reason_for(fault)) for fault in distinct)
        lines.append(
            f"{count(len(distinct) - known, 'fault')}{f' and {known} known' if known else ''}; "
            f"checked {count(self.counts['op_calls'], 'call')} "
            f"of {count(len(self.ops), 'custom op')} "
            f"in {count(self.counts['layouts'], 'layout')}, "
            f"and {count(self.counts['compiled_calls'], 'call')} of compiled graphs"
            + ("; Triton kernels were interpreted on the CPU" if self.interpreted else "")
        )
        return lines

    def write(self, path: Path) -> None:
        faults = [
            {
                **json.loads(json.dumps(fault, default=vars)),
                "met_in": where,
                "known": self.known.reason_for(fault),
            }
            for where, fault in self.faults
        ]
        counts = {key: self.counts[key] for key in ("op_calls", "layouts", "compiled_calls")}
        report = {
            "format": FORMAT,
            "torch": torch.__version__,
            "interpreted": self.interpreted,
            "checked": {"ops": sorted(self.ops), **counts},
            "faults": faults,
            "not_checked": self._gaps,
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
