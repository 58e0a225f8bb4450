"""Makes a plan's steps, in this process or in others, and gathers their results in a report."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

import torch

from ..base import lines
from ..compare import fakes
from ..process.forking import can_fork
from ..process.isolate import Died, isolated
from ..process.payload import CannotIsolate
from ..process.torch_errors import brief
from ..replay.op_plan import EVERY, GRADIENT, Step
from ..replay.wrapper import Wrapper
from ..report.reasons import Note, Reason
from ..report.report import YOUR_KERNEL, Fault, Report, add, note
from ..tensors.derived import GIVEN
from .op_baseline import WIDER
from .op_groups import Groups, Made
from .op_trials import SAMPLE, Result, Trials, kernel_fault


@functools.cache
def _warm_up() -> None:
    """Import in this process what each forked one would otherwise import again."""
    fakes.fake_call(torch.add, (torch.ones(1), 1), {})


class Sweep:
    def __init__(self, report: Report, trials: Trials, apart: bool) -> None:
        self.report, self.trials, self.plan, self.apart = report, trials, trials.plan, apart
        self._is_careful = apart and self.plan.is_on_gpu

    def _results(self, steps: list[Step]) -> Generator[Result, None, None]:
        waiting = steps.copy()
        while waiting and self.apart:
            try:
                yield from self._in_a_worker(waiting)
            except CannotIsolate as error:
                why = f"segfaults and hangs, because the op ran in this process: {error}"
                note(self.report, Note(Reason.UNSUPPORTED, why))
                self.apart = False
        yield from map(self._here, waiting)

    def _in_a_worker(self, waiting: list[Step]) -> Iterator[Result]:
        """Yields the steps' results. Each step leaves `waiting` when its result comes."""
        if can_fork():
            _warm_up()
        needs = None if can_fork() else self.plan.needs()
        for step, result in isolated(self.trials, waiting.copy(), self.trials.timeout, needs=needs):
            if isinstance(result, Died) and result.during == WIDER:
                self.trials.may_widen = False  # and the step is made again
                return
            if isinstance(result, Died):
                result = self._of_death(step, result)
            elif needs and result.has_raised and self._works_here(step):
                raise CannotIsolate("it fails in a new interpreter, which lacks some of its state")
            waiting.remove(step)
            yield result

    def _is_risky_here(self, step: Step) -> bool:
        return self._is_careful and step.layout == "offset"

    def _works_here(self, step: Step) -> bool:
        return not (self._is_risky_here(step) or self._here(step, fresh=True).has_raised)

    def _here(self, step: Step, fresh: bool = False) -> Result:
        if self._is_risky_here(step):
            why = "a misaligned access would end this process's CUDA context"
            return Result(notes=[Note(Reason.UNSUPPORTED, step, why)], checked=False)
        try:  # what a worker is sent has made no step
            return (copy.copy(self.trials) if fresh else self.trials)(step)
        except Exception as error:  # only a crash of the device gets here
            message = f"the op crashes on the device: {brief(error)}"
            fault = Fault("crash", message, self.plan.name, step.argument, owner=YOUR_KERNEL)
            rest = Note(Reason.UNSUPPORTED, f"the layouts after {step}, which crashed")
            return Result([fault], [rest], is_last=True)

    def _of_death(self, step: Step, death: Died) -> Result:
        what = "hangs" if death.kind == "hang" else "kills the process"
        if death.during not in ("", SAMPLE):  # in a call that no program would make
            gap = Note(Reason.UNSUPPORTED, step, f"{death.during} {what}", death.how)
            return Result(notes=[gap], checked=False)
        fault = kernel_fault(self.plan, step, death.kind, f"the op {what}: {death.how}")
        if step.argument != GRADIENT:
            fault.repro = self.trials.repro_of(fault, self.plan.arguments(step))
        return Result([fault])

    def _made(self, steps: Sequence[Step]) -> Generator[Made, None, None]:
        """Yields each step with its result, up to one that is the last."""
        with closing(self._results(list(steps))) as results:
            for step, result in zip(steps, results, strict=False):
                yield Made(step, result)
                if result.is_last:
                    return

    def run(self) -> None:
        report, plan, here = self.report, self.plan, lines.here()
        entries: dict[bool, str] = {}
        firsts: dict[Step, list[Fault]] = {}
        for step, result in Groups(plan, self._made):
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
                    and not result.is_last
                    and step != plan.steps[0]
                    and not isinstance(plan.op, Wrapper)
                ):
                    firsts.setdefault(dataclasses.replace(step, is_shielded=True), []).append(fault)
            if result.is_last or (not report.checked and Step(GIVEN) not in plan.steps[1:]):
                break  # the latter: it fails on the sample itself
        self._find_callees(firsts)

    def _find_callees(self, firsts: dict[Step, list[Fault]]) -> None:
        """Fills in `via`. A fault that goes when the ops inside get contiguous copies is theirs."""
        for faults, result in zip(firsts.values(), self._results(list(firsts)), strict=True):
            for fault in faults if result.checked and result.spared else ():
                if all(other.kind == "fake" for other in result.faults):
                    fault.via = result.spared[0]
