"""What a run of the fuzzer has found: the groups, their repros and the totals."""

from __future__ import annotations

import argparse
import collections
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..activation import selection
from ..report.report import count
from .case import Case
from .causes import Failure, cause, excuse_for

SIDES = {"stock": frozenset[str](), "patched": selection.DEFAULT}


class Finding(NamedTuple):
    """A program that fails on either side. The case and the failure are shrunk, if they can be."""

    stock: Failure | None
    patched: Failure | None
    case: Case
    failure: Failure  # that with the patches on, if there is one
    shrunk: bool

    @classmethod
    def of(cls, case: Case, record: dict[str, Any]) -> Finding:
        stock, patched = (record[side] and Failure(*record[side]) for side in SIDES)
        if "shrunk" in record:
            small = Case.from_dict(record["shrunk"])
            return cls(stock, patched, small, Failure(*record["shrunk_failure"]), True)
        return cls(stock, patched, case, patched or stock, False)

    @property
    def side(self) -> str:
        return "patched" if self.patched else "stock"

    @property
    def title(self) -> str:
        if not self.patched:
            return "mended by the patches"
        return "fails either way" if self.stock else "BROKEN BY THE PATCHES"

    def counts(self) -> dict[str, bool]:
        excused = bool(self.patched and self.shrunk and excuse_for(self.case, self.failure))
        return {
            "stock": bool(self.stock) and not (excused and self._same_on_stock),
            "patched": bool(self.patched) and not excused,
            "broken": not self.stock,
            "excused": excused,
        }

    @property
    def _same_on_stock(self) -> bool:
        return self.stock is not None and self.stock.signature == self.failure.signature

    def script(self, device: str) -> str:
        """If stock torch fails the same way, the script is for upstream, and leaves us out."""
        patches = SIDES["stock" if self._same_on_stock else self.side]
        return self.case.script(": ".join(self.failure), device, patches)


def is_checked(record: dict[str, Any]) -> bool:
    return not any(failure and failure[0] == "unchecked" for failure in map(record.get, SIDES))


def report(
    findings: Mapping[int, Finding], checked: int, unchecked: int, options: argparse.Namespace
) -> int:
    """Write a repro for each finding, print the groups and the totals, and give the exit status."""
    groups: dict[tuple[str, str], list[tuple[int, Path]]] = collections.defaultdict(list)
    totals: collections.Counter[str] = collections.Counter()
    for seed, finding in findings.items():
        totals.update(name for name, holds in finding.counts().items() if holds)
        script = options.out / f"repro_{seed}.py"
        script.write_text(finding.script(options.device), encoding="utf-8")
        why = cause(finding.case, finding.failure, finding.shrunk)
        groups[finding.title, why].append((len(finding.case.lines), script))
    for (title, why), members in sorted(groups.items()):
        print(f"{len(members):4}  {title}: {why}\n      {min(members)[1]}")
    faults = totals["broken"] + (0 if options.harm else totals["patched"])
    found = (
        f"the patches harm {faults}; {len(findings) - faults} fail on stock torch too"
        if options.harm
        else f"layout faults in {totals['stock']} on stock torch and {totals['patched']} with the "
        f"patches, which break {totals['broken']}; {totals['excused']} fail for other reasons"
    )
    rest = f"; {unchecked} more could not be checked" if unchecked else ""
    print(f"torch {torch.__version__}, {count(checked, 'program')}: {found}{rest}")
    return int(bool(faults or not checked))
