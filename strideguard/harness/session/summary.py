"""The findings of a whole test run or program: as text, and as a JSON report."""

from __future__ import annotations

import collections
import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..core.errors import BROKEN, REFUSES
from ..core.report import FORMAT, Fault, count
from .findings import NAMES, Findings
from .known import KnownFailures

_MOST_REASONS = 3
_MOST_LAYOUTS = 4
_CHECKS = ("op_calls", "function_calls", "launches", "compiled_calls")
_NOTHING = "no custom op was called, no Triton kernel launched, and no graph compiled and called"
_Met = list[tuple[str, Fault]]  # each with the test that met it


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


def _condensed(gaps: list[str]) -> list[str]:
    """One line for all the layouts that an op refuses with the same error."""
    steps: dict[tuple[str, str], list[str]] = {}
    for text in gaps:
        head, refuses, error = text.partition(f": the op {REFUSES}")
        op, _, step = head.rpartition(": ") if refuses else (text, "", "")
        steps.setdefault((op, error), []).extend([step] * bool(refuses))
    return [
        f"{op}: it refuses {count(found, 'layout')}, such as {found[0]}{error}" if found else op
        for (op, error), found in steps.items()
    ]


class Summary:
    def __init__(
        self, known: KnownFailures, interpreted: bool = False, emulated: bool = False
    ) -> None:
        self.known, self.interpreted, self.emulated = known, interpreted, emulated
        self.faults: _Met = []
        self.counts: collections.Counter[str] = collections.Counter()
        self.names: dict[str, set[str]] = {name: set() for name in NAMES}
        self.not_checked: dict[str, None] = {}

    def add(self, where: str, findings: dict[str, Any]) -> None:
        self.faults += [(where, Fault.from_dict(fault)) for fault in findings["faults"]]
        self.counts.update(findings["counts"])
        for kind, names in self.names.items():
            names.update(findings[kind])
        self.not_checked.update(dict.fromkeys(findings["not_checked"]))

    @property
    def _gaps(self) -> list[str]:
        skipped = self.counts["skipped_tests"]
        gaps = [f"{count(skipped, 'test')} beyond the interpreter; -rs says why"] * bool(skipped)
        gaps += [*self.not_checked, *_without_backward(self.counts)]
        return sorted(gaps, key=lambda text: BROKEN not in text)

    @property
    def has_new_faults(self) -> bool:
        return any(not self.known.reason_for(fault) for _, fault in self.faults)

    @property
    def has_checked(self) -> bool:
        return any(self.counts[key] for key in _CHECKS)

    @property
    def broken_checks(self) -> int:
        return sum(BROKEN in text for text in self.not_checked)

    def _groups(self) -> list[_Met]:
        groups: dict[tuple[Any, ...], _Met] = {}
        for where, fault in self.faults:
            groups.setdefault((fault.op, fault.kind, fault.argument), []).append((where, fault))
        return list(groups.values())

    def distinct(self) -> list[Fault]:
        """Those of an op that only calls a faulty one come last."""
        return sorted((met[0][1] for met in self._groups()), key=lambda fault: bool(fault.via))

    def stale(self, defined: Collection[str]) -> Iterator[str]:
        """The entries of no more use. `defined` are the labels of those whose op exists."""
        checked = [name for kind in ("ops", "functions", "kernels") for name in self.names[kind]]
        faults = [fault for _, fault in self.faults]
        for entry in (*self.known.failures, *self.known.contiguous):
            is_checked = any(map(entry.is_of, checked))
            if not entry.for_this_torch or any(map(entry.matches, faults)):
                continue
            if not is_checked and entry.label not in defined:
                yield f"{entry.label}: there is no op, function or kernel of that name"
            elif is_checked and entry in self.known.failures:
                yield f"{entry.label}: it was checked, and has no such fault"
            elif is_checked:
                swept = (text.split(" ", 1) for text in self.names["arguments"])
                names = [name for op, name in swept if entry.is_of(op)]
                if names and not any(map(entry.names, names)):
                    yield f"{entry.label}: its arguments are {', '.join(sorted(set(names)))}"

    def _rows(self, met: _Met, in_full: bool) -> list[str]:
        where, fault = met[0]
        reason = self.known.reason_for(fault)
        if in_full and not reason:
            return str(fault).splitlines()
        seen = (text.removeprefix(f"{fault.argument} ") for _, f in met for text in f.seen_with)
        layouts, others = list(dict.fromkeys(seen)), len({test for test, _ in met}) - 1
        more = len(layouts) - _MOST_LAYOUTS
        named = f"{fault.argument}, " if fault.argument else ""
        layouts[_MOST_LAYOUTS:] = [f"{more} more"] * (more > 0)
        return [
            f"{fault.kind}: {fault.message}",
            f"  {named}at {fault.source}; fault of {fault.owner}",
            *[f"  layout: {', '.join(layouts)}"] * bool(layouts),
            f"  met in {where}" + (f" and {others} more" if others else ""),
            *[f"  known: {reason}"] * bool(reason),
        ]

    def _by_op(self, in_full: bool) -> Iterator[str]:
        firsts = [met[0][1] for met in self._groups()]
        faulty = {fault.op for fault in firsts if fault.kind != "fake" and not fault.via}
        own: dict[str, list[str]] = {}
        callers: dict[str, dict[Any, list[str]]] = {}
        for met in self._groups():
            fault = met[0][1]
            if fault.via and fault.via in faulty:
                arguments = callers.setdefault(fault.via, {}).setdefault(fault.op, [])
                arguments.append(str(fault.argument))
            else:
                own.setdefault(fault.op or "compiled code", []).extend(self._rows(met, in_full))
        for op, rows in sorted(own.items()):
            yield op
            yield from (f"  {row}" for row in rows)
            for caller, arguments in callers.get(op, {}).items():
                yield f"  also in {caller}, which calls it: {', '.join(dict.fromkeys(arguments))}"

    def _checked(self) -> str:
        if not self.has_checked:
            return f"nothing was checked: {'see above' if self._gaps else _NOTHING}"
        counts, names = self.counts, self.names
        calls = f"{count(counts['op_calls'], 'call')} of {count(names['ops'], 'custom op')}"
        if functions := names["functions"]:
            made = count(counts["function_calls"], "call")
            calls += f" and {made} of {count(functions, 'autograd function')}"
        parts = [f"{calls} in {count(counts['layouts'], 'layout')}"]
        if kernels := names["kernels"]:
            launches = f"{counts['launches']} launch{'es' * (counts['launches'] != 1)}"
            parts += [f"{launches} of {count(kernels, 'Triton kernel')}"]
        parts += [f"and {count(counts['compiled_calls'], 'call')} of compiled graphs"]
        return f"checked {', '.join(parts)}"

    def lines(self, in_full: bool = False, most_gaps: int | None = None) -> list[str]:
        gaps = _condensed(self._gaps)
        lines = [*self._by_op(in_full), *(f"not checked: {text}" for text in gaps[:most_gaps])]
        if most_gaps and (more := len(gaps[most_gaps:])):
            lines.append(f"not checked: {more} more, which -v and the JSON report list")
        distinct = self.distinct()
        known = sum(bool(self.known.reason_for(fault)) for fault in distinct)
        faults = f"{count(len(distinct) - known, 'fault')}{f' and {known} known' * bool(known)}"
        total = [
            *[faults] * (self.has_checked or bool(distinct)),
            self._checked(),
            *["CUDA was emulated"] * self.emulated,
            *["Triton kernels were interpreted on the CPU"] * self.interpreted,
        ]
        # A CI runner would obey a line of the user's text that starts with "::".
        return [" ".join(line.splitlines()) for line in (*lines, "; ".join(total))]

    def write(self, path: Path, stale: Collection[str] = ()) -> None:
        firsts = set(map(id, self.distinct()))
        faults = [
            {
                **vars(fault),
                "repro": fault.repro if id(fault) in firsts else None,
                "met_in": where,
                "known": self.known.reason_for(fault),
            }
            for where, fault in self.faults
        ]
        names = {kind: sorted(self.names[kind]) for kind in ("ops", "functions", "kernels")}
        report = {
            "format": FORMAT,
            "torch": torch.__version__,
            "interpreted": self.interpreted,
            "emulated": self.emulated,
            "checked": {**names, **{key: self.counts[key] for key in (*_CHECKS, "layouts")}},
            "faults": faults,
            "stale": list(stale),
            "not_checked": self._gaps,
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(report, default=vars) + "\n", encoding="utf-8")
