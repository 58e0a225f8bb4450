"""One step of `check_op`: the call, against its fake, its schema and the contiguous call."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..base.edit import Edit
from ..compare import fakes
from ..process import budget, isolate, source, torch_errors
from ..process.dynamo_state import really_eager
from ..process.errors import Unchecked, discarding_errors
from ..process.torch_errors import brief, is_out_of_memory
from ..replay.op import BackwardFailed, OpCall, OpRun
from ..replay.op_modes import Shielded
from ..replay.op_plan import GRADIENT, Plan, Step
from ..replay.wrapper import Wrapper
from ..report import repro
from ..report.function_repro import of_function
from ..report.reasons import Note, Reason, why
from ..report.report import YOUR_KERNEL, Fault
from ..tensors.calls import Call
from ..tensors.derived import GIVEN, REPEATING, layout_for
from ..tensors.layout import Layout
from ..triton import launches
from . import schema
from .op_baseline import RERUN, Baseline, are_same

_FIX = "read it by its strides, or call .contiguous() on it first, or raise an error for it"
SAMPLE = "the contiguous run"
_FILL = 1  # not with zeros, which would hide a lost write of a 0
_SLOWEST = 10  # times the contiguous run, which a layout may take even beyond the timeout


@dataclass
class Result:
    faults: list[Fault] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    checked: bool = True
    entries: dict[bool, str] = field(default_factory=dict)  # as of a run
    spared: list[str] = field(default_factory=list)  # the ops that a shielded step has spared
    is_last: bool = False  # the budget is spent, or the device is lost
    fake_raised: bool = False

    @property
    def has_raised(self) -> bool:
        """Whether the op, its backward, its fake or the check has."""
        errors = (Reason.BROKEN, Reason.REFUSED, Reason.FAILS_IN_EAGER)
        return self.fake_raised or any(gap.reason in errors for gap in self.notes)


def kernel_fault(
    plan: Plan,
    step: Step,
    kind: str,
    message: str,
    argument: str | None = None,
    fix: str | None = None,
) -> Fault:
    argument = argument or step.argument
    tensor = plan.inputs(plan.arguments(step)).get(argument)
    layout = None if tensor is None else Layout.of(tensor)
    fault = Fault(kind, message, plan.name, argument, None, layout, owner=YOUR_KERNEL)
    return dataclasses.replace(fault, fix=fix or _FIX, layout=step.layout)


def _is_a_limit(error: BaseException) -> bool:
    return is_out_of_memory(error) or isinstance(error, Unchecked)


@contextmanager
def _ready(interpret: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if interpret:
            from ..triton.interpreter import interpreting

            stack.enter_context(interpreting())
        elif launches.JIT in sys.modules:
            launches.observe_real(edit := Edit())
            stack.enter_context(edit)
        # What the kernel compiles would be compiled again for each layout.
        stack.enter_context(really_eager())
        yield


class Trials:
    """The work of one process on one plan. It can be pickled before its first step."""

    def __init__(self, plan: Plan, interpret: bool, timeout: float) -> None:
        self.plan, self.interpret, self.timeout = plan, interpret, timeout
        self.may_widen = True
        self._with_backward = not plan.has_schema or schema.has_backward(plan.op)
        self._sample: Baseline | None = None
        self._fill: int | None = None

    def __call__(self, step: Step) -> Result:
        try:
            budget.need_time("it")
            with _ready(self.interpret):
                return self._result(step)
        except budget.OverBudget as error:
            gap = Note(Reason.LIMIT, f"{step} and later layouts", error)
            return Result(notes=[gap], checked=False, is_last=True)
        except Exception as error:
            if torch_errors.is_crash(error):
                raise
            return Result(notes=[Note(Reason.of(error), step, why(error))], checked=False)

    def _runner(self, step: Step) -> OpCall:
        return OpCall(self.plan, step, self.plan.arguments(step), self._with_backward, self._fill)

    def _baseline(self, step: Step, notes: list[Note]) -> Baseline:
        is_sample = step.layout not in REPEATING
        if is_sample and self._sample:
            return self._sample
        isolate.stage(SAMPLE if step == self.plan.steps[0] else RERUN)
        runner = self._runner(step)
        try:
            baseline = Baseline(runner, self.may_widen)
        except BackwardFailed as failure:
            error = failure.__cause__ or failure
            if not is_sample or isinstance(error, budget.OverBudget):
                raise
            what = "its gradients, because backward fails in eager"
            notes.append(Note(Reason.FAILS_IN_EAGER, what, brief(error)))
            self._with_backward = False
            baseline = Baseline(dataclasses.replace(runner, with_backward=False), self.may_widen)
        if is_sample:
            self._sample = baseline
        return baseline

    def _must_update(self, step: Step, baseline: Baseline | None = None) -> bool:
        """Whether the op is to write to an argument whose elements the step would make overlap.

        The sample may not show it, if it holds the new values already.
        """
        name = step.argument
        if step.layout not in REPEATING or name not in self.plan.names or self.plan.may_spare(name):
            return False
        return (baseline or self._baseline(self.plan.steps[0], [])).want.wrote_to(name)

    def _needs_filling(self, baseline: Baseline, got: OpRun) -> bool:
        """Whether values differ at all, and the op leaves some unwritten.

        What that memory holds can pass for a fault, or be so large that it hides one.
        """
        may_help = self._fill is None and not are_same(baseline.want.values, got.values)
        return may_help and baseline.shows_uninitialized

    def _result(self, step: Step) -> Result:
        notes: list[Note] = []
        baseline = None
        if self._must_update(step):
            return Result(checked=False)
        try:
            baseline = self._baseline(step, notes)
        except Exception as error:
            if step.layout != GIVEN or torch_errors.is_crash(
                error
            ):  # or else it may take only that layout
                return self._raised(step, error, dense=True)
        if baseline and self._must_update(step, baseline):
            return Result(checked=False)
        runner = self._runner(step)
        if step.argument == GRADIENT and baseline:
            seeds = baseline.want.seeds or ()
            if not any(layout_for(seed, step.layout) for seed in seeds):
                return Result(checked=False)
        isolate.stage("", max(self.timeout, _SLOWEST * baseline.want.seconds) if baseline else None)
        shield = Shielded(self.plan.op)
        try:
            with shield if step.is_shielded else nullcontext():
                got = runner.run(dense=False)
        except Exception as error:
            return self._raised(step, error, dense=False)
        isolate.stage(RERUN)
        if baseline and self._needs_filling(baseline, got):
            self._fill, self._sample = _FILL, None
            return self._result(step)
        found = list(self._faults(runner, baseline, got, notes))
        found = [self._complete(fault, runner, got) for fault in found]
        beyond = got.launches.beyond()
        if step != self.plan.steps[0]:  # the sample's own are told at its step
            usual = {fault.source for fault in baseline.want.launches.beyond()} if baseline else ()
            beyond = [fault for fault in beyond if fault.source not in usual][:1]
            for first in beyond:  # which is why the values differ
                fault = kernel_fault(self.plan, step, "crash", f"in {first.op}, {first.message}")
                beyond[0] = dataclasses.replace(
                    self._complete(fault, runner, got), source=first.source
                )
                found = [fault for fault in found if fault.kind == "fake"]
        faults = [*found, *beyond, *got.wrong_fakes]
        return Result(
            faults,
            notes + got.notes,
            entries=got.entries,
            spared=shield.spared,
            fake_raised=got.fake_raised,
        )

    def _faults(
        self, runner: OpCall, baseline: Baseline | None, got: OpRun, notes: list[Note]
    ) -> Iterator[Fault]:
        plan, step = self.plan, runner.step
        if plan.has_schema:
            if step.argument != GRADIENT and (fault := self._against_fake(runner, got, notes)):
                yield fault
            writes = schema.stray_writes(got.inputs, got.before, plan.written)
            for breach in [*writes, *schema.hidden_aliases(plan.op, got.inputs, got.results)]:
                yield kernel_fault(plan, step, *breach)
        if baseline and (difference := baseline.difference(got, notes)):
            fault = kernel_fault(
                plan, step, difference.kind, difference.message, fix=difference.fix
            )
            yield fault.with_verdict_of(difference)

    def _complete(self, fault: Fault, runner: OpCall, got: OpRun | None = None) -> Fault:
        seeds: list[Tensor] | None = got.seeds if got and fault.kind != "fake" else None
        if got and fault.kind != "fake" and (suspect := got.launches.suspect()):
            fault.source = suspect.line
        if seeds and fault.argument == GRADIENT:
            fault.eager = Layout.of(seeds[0])
        fault.repro = self.repro_of(fault, runner.call, seeds)
        return fault

    def repro_of(self, fault: Fault, call: Call, seeds: list[Tensor] | None = None) -> str | None:
        op = self.plan.op
        if self.plan.has_schema:
            return repro.of_call(op, *call, fault, seeds, self.interpret)
        with discarding_errors("writing a repro"):  # which must not cost the finding
            inputs = self.plan.inputs(call).items()
            in_sample = {id(tensor): self.plan.in_sample(name, tensor) for name, tensor in inputs}
            if isinstance(op, Wrapper):
                op, call = op.__wrapped__, op.unnamed(call[1])
            return of_function(op, call, in_sample, fault, seeds, self.interpret)
        return None

    def _raised(self, step: Step, error: BaseException, dense: bool) -> Result:
        plan = self.plan
        error = (isinstance(error, BackwardFailed) and error.__cause__) or error
        if _is_a_limit(error) or torch_errors.is_crash(error):
            raise error
        if breach := schema.breach_in(error):
            fault = kernel_fault(plan, step, *breach)
        elif not dense and plan.has_schema and torch.Tag.flexible_layout in plan.op.tags:
            message = f"it is tagged flexible_layout, but raises {brief(error)}"
            fault = kernel_fault(plan, step, "crash", message)
        else:
            reason = Reason.FAILS_IN_EAGER if dense else Reason.REFUSED
            what = "the op fails in eager" if dense else "the op refuses this layout"
            return Result(notes=[Note(reason, step, what, brief(error))], checked=False)
        return Result([self._complete(fault, OpCall(plan, step, plan.arguments(step), False))])

    def _against_fake(self, runner: OpCall, got: OpRun, notes: list[Note]) -> Fault | None:
        op = self.plan.op
        try:
            with source.entered() as entry:
                fault = fakes.first_difference(op, *runner.call, got.results)
        except Exception as error:
            if torch_errors.has_no_fake(error):
                notes.append(Note(Reason.UNSUPPORTED, "the fake, because the op has none"))
                return None
            got.fake_raised = True
            message = f"the fake raises, and the kernel does not: {brief(error)}"
            fault = fakes.fake_fault(op, message)
        if fault:
            fault.source = source.of_function(source.fake_of(op)) or next(iter(entry), None)
        return fault
