"""Makes a plan's steps, in this process or in others, and gathers their results in a report."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

import torch

from ...patches._infra import lines
from ..core import fakes, repro
from ..core.isolate import CannotIsolate, Died, isolated
from ..core.layouts import GIVEN
from ..core.report import Fault, Report, add, note
from .steps import EVERY, GRADIENT, Step
from .trials import SAMPLE, Result, Trials, kernel_fault
from .verdict import WIDER


@functools.cache
def _warm_up() -> None:
    """Import in this process what each forked one would otherwise import again."""
    fakes.fake_call(torch.add, (torch.ones(1), 1), {})


class Sweep:
    def __init__(self, report: Report, trials: Trials, apart: bool) -> None:
        self.report, self.trials, self.plan, self.apart = report, trials, trials.plan, apart

    def _prelude(self) -> str:
        ops = [self.plan.op] * self.plan.has_schema
        return repro.script("Defines the op", repro.definitions(ops))

    def _results(self, steps: list[Step]) -> Iterator[Result]:
        waiting = steps.copy()
        while waiting and self.apart:
            _warm_up()
            timeout = self.trials.timeout
            try:
                for step, result in isolated(
                    self.trials, waiting.copy(), timeout, prelude=self._prelude
                ):
                    if isinstance(result, Died) and result.during == WIDER:
                        self.trials.may_widen = False  # and the step is made again
                        break
                    waiting.remove(step)
                    yield self._of_death(step, result) if isinstance(result, Died) else result
            except CannotIsolate as error:
                note(
                    self.report, f"segfaults and hangs, because the op ran in this process: {error}"
                )
                self.apart = False
        yield from map(self.trials, waiting)

    def _of_death(self, step: Step, death: Died) -> Result:
        what = "hangs" if death.kind == "hang" else "kills the process"
        if death.during not in ("", SAMPLE):  # in a call that no program would make
            return Result(notes=[f"{step}: {death.during} {what}: {death.how}"], checked=False)
        fault = kernel_fault(self.plan, step, death.kind, f"the op {what}: {death.how}")
        if step.argument != GRADIENT:
            fault.repro = repro.of_call(self.plan.op, *self.plan.arguments(step), fault)
        return Result([fault])

    def run(self) -> None:
        report, plan, here = self.report, self.plan, lines.here()
        entries: dict[bool, str] = {}
        firsts: dict[Step, list[Fault]] = {}
        for step, result in zip(plan.steps, self._results(plan.steps), strict=False):
            entries = {**result.entries, **entries}
            if result.checked:
                report.checked.append(str(step))
            for text in result.notes:
                note(report, text)
            for fault in result.faults:
                in_backward = fault.kind == "gradient" or fault.argument == GRADIENT
                fault.source = fault.source or plan.source(in_backward, entries) or here
                if fault.argument == EVERY and any(f.kind == fault.kind for f in report.faults):
                    continue  # an argument has been named for it already
                add(report, fault, str(step))
                if (
                    report.faults[-1] is fault
                    and fault.kind != "fake"
                    and step.layout != "contiguous"
                ):
                    firsts.setdefault(dataclasses.replace(step, is_shielded=True), []).append(fault)
            if result.is_last or (not report.checked and Step(GIVEN) not in plan.steps):
                break  # the latter: it fails on the sample itself
        self._find_callees(firsts)

    def _find_callees(self, firsts: dict[Step, list[Fault]]) -> None:
        """A fault that goes when the ops inside get contiguous copies is theirs."""
        for faults, result in zip(firsts.values(), self._results(list(firsts)), strict=True):
            for fault in faults if result.checked and result.spared else ():
                if all(other.kind == "fake" for other in result.faults):
                    fault.via = result.spared[0]
