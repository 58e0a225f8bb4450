"""The findings of a whole test run or program: as text, and as a JSON report."""

from __future__ import annotations

import collections
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..tensors.derived import BY_ORDINARINESS, GIVEN
from .findings import NAMES, Findings
from .known import KnownFailures
from .reasons import Note, Reason
from .report import FORMAT, Fault, Identity, count

_MOST_REASONS = 3
_MOST_LAYOUTS = 4
_CHECKS = ("op_calls", "function_calls", "wrapper_calls", "launches", "compiled_calls")
_CALLED = ("ops", "functions", "wrappers", "kernels")
_NOTHING = "no custom op was called, no Triton kernel launched, and no graph compiled and called"


class Met(NamedTuple):
    test: str
    fault: Fault


def _without_backward(counts: Mapping[str, int]) -> list[Note]:
    calls = counts.get("awaiting_backward", 0)
    text = f"the gradients of {count(calls, 'call')}, whose backward did not run"
    return [Note(Reason.UNSUPPORTED, text)] if calls > 0 else []


def _at_most(most: int, texts: Sequence[str]) -> list[str]:
    return [*texts[:most], f"{len(texts) - most} more"] if len(texts) > most else [*texts]


def gaps_of(findings: Findings) -> list[Note]:
    return [*findings.not_checked, *_without_backward(findings.counts)]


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
    gaps = _at_most(_MOST_REASONS, gaps_of(findings))
    if not any(checked) and not gaps:
        return "nothing was checked: no graph was compiled and called, and no custom op was called"
    done = (
        f"checked {' and '.join(filter(None, checked))}" if any(checked) else "nothing was checked"
    )
    faults = (
        f"{count(findings.distinct_faults(), 'fault')}; " if any(checked) or findings.faults else ""
    )
    left = f"not checked: {' | '.join(gaps)}" if gaps else "none was skipped"
    return " ".join(f"{faults}{done}; {left}".split())


def _condensed(gaps: list[Note]) -> list[str]:
    """Returns their texts, with one line for all the layouts that an op refuses with one error."""
    steps: dict[tuple[str, str], list[str]] = {}
    for gap in gaps:
        if gap.reason is Reason.REFUSED:
            *op, step, _, error = gap.parts
            steps.setdefault((": ".join(op), error), []).append(step)
        else:
            steps[gap, ""] = []
    return [
        f"{op}: it refuses {count(found, 'layout')}, such as {found[0]}: {error}" if found else op
        for (op, error), found in steps.items()
    ]


def _rarity(fault: Fault) -> int:
    """Of the layout that shows it. Without one, it is the program's own."""
    return BY_ORDINARINESS.index(fault.layout or GIVEN)


class Summary:
    def __init__(
        self, known: KnownFailures, interpreted: bool = False, emulated: bool = False
    ) -> None:
        self.known, self.interpreted, self.emulated = known, interpreted, emulated
        self.faults: list[Met] = []
        self.counts: collections.Counter[str] = collections.Counter()
        self.names: dict[str, set[str]] = {name: set() for name in NAMES}
        self.not_checked: dict[Note, None] = {}
        self.advice: dict[tuple[str | None, str | None], Fault] = {}

    def add(self, where: str, findings: dict[str, Any]) -> None:
        self.faults += [Met(where, Fault.from_dict(fault)) for fault in findings["faults"]]
        for fault in map(Fault.from_dict, findings["advice"]):
            self.advice.setdefault((fault.op, fault.source), fault)
        self.counts.update(findings["counts"])
        for kind, names in self.names.items():
            names.update(findings[kind])
        self.not_checked.update(dict.fromkeys(map(Note.from_list, findings["not_checked"])))

    @property
    def _gaps(self) -> list[Note]:
        gaps = [*self.not_checked, *_without_backward(self.counts)]
        if skipped := self.counts["skipped_tests"]:
            text = f"{count(skipped, 'test')} beyond the interpreter; -rs says why"
            gaps.insert(0, Note(Reason.LIMIT, text))
        if untried := sorted(self.names["kernels"] - self.names["tried"]):
            gaps.insert(0, Note(Reason.UNSUPPORTED, f"other layouts for {', '.join(untried)}"))
        return sorted(gaps, key=lambda gap: gap.reason is not Reason.BROKEN)

    @property
    def has_new_faults(self) -> bool:
        return any(not self.known.reason_for(fault) for _, fault in self.faults)

    @property
    def has_checked(self) -> bool:
        return any(self.counts[key] for key in _CHECKS)

    @property
    def has_only_launched(self) -> bool:
        return bool(self.names["kernels"]) and not self.names["tried"]

    @property
    def broken_checks(self) -> int:
        return sum(gap.reason is Reason.BROKEN for gap in self.not_checked)

    def _groups(self) -> list[list[Met]]:
        groups: dict[Identity, list[Met]] = {}
        for where, fault in self.faults:
            groups.setdefault(fault.identity, []).append(Met(where, fault))
        return list(groups.values())

    def distinct(self) -> list[Fault]:
        """Returns each finding once. Those of an op that only calls a faulty one come last."""
        return sorted((met[0].fault for met in self._groups()), key=lambda fault: bool(fault.via))

    def stale(self, defined: Collection[str]) -> Iterator[str]:
        """Yields the entries of no more use. `defined` are the labels of those whose op exists."""
        checked = [name for kind in _CALLED for name in self.names[kind]]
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

    def _rows(self, met: list[Met], in_full: bool) -> list[str]:
        where, fault = met[0]
        reason = self.known.reason_for(fault)
        if in_full and not reason:
            return str(fault).splitlines()
        seen = (text.removeprefix(f"{fault.argument} ") for _, f in met for text in f.seen_with)
        layouts = _at_most(_MOST_LAYOUTS, list(dict.fromkeys(seen)))
        others = len({test for test, _ in met}) - 1
        named = f"{fault.argument}, " if fault.argument else ""
        rows = [
            f"{fault.kind}: {fault.message}",
            f"  {named}at {fault.source}; fault of {fault.owner}",
            f"  layout: {', '.join(layouts)}" if layouts else "",
            f"  met in {where}" + (f" and {others} more" if others else ""),
            f"  known: {reason}" if reason else "",
        ]
        return [row for row in rows if row]

    def _by_op(self, in_full: bool) -> Iterator[str]:
        firsts = [met[0].fault for met in self._groups()]
        faulty = {fault.op for fault in firsts if fault.kind != "fake" and not fault.via}
        own: dict[str, list[str]] = {}
        callers: dict[str, dict[str | None, list[str]]] = {}
        for met in sorted(self._groups(), key=lambda met: _rarity(met[0].fault)):
            fault = met[0].fault
            if fault.via and fault.via in faulty:
                arguments = callers.setdefault(fault.via, {}).setdefault(fault.op, [])
                arguments.append(str(fault.argument))
            else:
                own.setdefault(fault.op or "compiled code", []).extend(self._rows(met, in_full))
        ranks: dict[str | None, int] = {}
        for fault in sorted(firsts, key=_rarity):
            ranks.setdefault(fault.op, _rarity(fault))
        for op, rows in sorted(own.items(), key=lambda item: (ranks.get(item[0], 0), item[0])):
            yield op
            yield from (f"  {row}" for row in rows)
            for caller, arguments in callers.get(op, {}).items():
                yield f"  also in {caller}, which calls it: {', '.join(dict.fromkeys(arguments))}"

    def _advice(self) -> Iterator[str]:
        """Yields a line for each kernel."""
        by_kernel: dict[str | None, list[Fault]] = {}
        for fault in self.advice.values():
            by_kernel.setdefault(fault.op, []).append(fault)
        for kernel, (first, *others) in by_kernel.items():
            more = f" and {count(others, 'more line')}" if others else ""
            yield f"advice: {kernel}, at {first.source}{more}: {first.message}; {first.fix}"

    def _checked(self) -> str:
        if not self.has_checked:
            return f"nothing was checked: {'see above' if self._gaps else _NOTHING}"
        counts, names = self.counts, self.names
        calls = f"{count(counts['op_calls'], 'call')} of {count(names['ops'], 'custom op')}"
        for kind, noun in [("function", "autograd function"), ("wrapper", "plain function")]:
            if called := names[f"{kind}s"]:
                calls += f" and {count(counts[f'{kind}_calls'], 'call')} of {count(called, noun)}"
        parts = [f"{calls} in {count(counts['layouts'], 'layout')}"]
        if kernels := names["kernels"]:
            launches = f"{counts['launches']} launch{'' if counts['launches'] == 1 else 'es'}"
            parts += [f"{launches} of {count(kernels, 'Triton kernel')}"]
        parts += [f"and {count(counts['compiled_calls'], 'call')} of compiled graphs"]
        return f"checked {', '.join(parts)}"

    def lines(self, in_full: bool = False, most_gaps: int | None = None) -> list[str]:
        gaps = _condensed(self._gaps)
        lines = [*self._by_op(in_full), *self._advice()]
        lines += [f"not checked: {text}" for text in gaps[:most_gaps]]
        if most_gaps and (more := len(gaps[most_gaps:])):
            lines.append(f"not checked: {more} more, which -v and the JSON report list")
        distinct = self.distinct()
        known = sum(bool(self.known.reason_for(fault)) for fault in distinct)
        faults = f"{count(len(distinct) - known, 'fault')}{f' and {known} known' if known else ''}"
        total = [
            faults if self.has_checked or distinct else "",
            self._checked(),
            "kernels were launched, but no layout was tried" if self.has_only_launched else "",
            "CUDA was emulated" if self.emulated else "",
            "Triton kernels were interpreted on the CPU" if self.interpreted else "",
        ]
        # A CI runner would obey a line of the user's text that starts with "::".
        return [" ".join(line.splitlines()) for line in (*lines, "; ".join(filter(None, total)))]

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
        names = {kind: sorted(self.names[kind]) for kind in (*_CALLED, "tried")}
        report = {
            "format": FORMAT,
            "torch": torch.__version__,
            "interpreted": self.interpreted,
            "emulated": self.emulated,
            "checked": {**names, **{key: self.counts[key] for key in (*_CHECKS, "layouts")}},
            "faults": faults,
            "advice": list(self.advice.values()),
            "stale": list(stale),
            "not_checked": self._gaps,
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(report, default=vars) + "\n", encoding="utf-8")
