"""Sets one real call of a graph, and later its backward, against eager, and acts on a fault."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ..compare.runs import Run
from ..intercept import op_interceptors
from ..intercept.graphs import Code
from ..process import memory, ranks, torch_errors
from ..process.errors import Unchecked, discarding_errors, limit_behind
from ..replay import effects
from ..replay.graph import (
    ANY_SEEDS,
    Gradients,
    GraphRunner,
    Reference,
    Seeds,
    aside,
    gradients_of,
)
from ..report.report import Fault, LayoutError, Report
from . import policy
from .fallback import Fallback
from .gradients import Backward, Tap
from .history import History
from .judging import Judge
from .regions import Region
from .rehearsal import rehearsed
from .session import Session


def _as_autograd_has_them(inputs: Sequence[Any]) -> list[Any]:
    return [(t.grad_fn, t.shape, t.stride()) for t in inputs if isinstance(t, Tensor)]


class CallCheck:
    def __init__(
        self,
        session: Session,
        history: History,
        fallback: Fallback,
        reference: Reference,
        spend: Callable[[float], None],
    ) -> None:
        """`spend` is told of the seconds that the check takes."""
        self.session, self.history, self.info = session, history, history.info
        self.reference, self.spend = reference, spend
        self.awaits_backward = self.keeps_eagers = False
        self._fallback, self._judge = fallback, Judge(session, history, is_random=False)
        self._is_in_a_region = False
        self._rehearsed: Gradients | None = None  # eager's, after a fault in a rehearsal

    @contextmanager
    def guard(self, subject: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            with self.session.guarding(subject), memory.given_back(), aside():
                yield
        finally:
            self.spend(time.monotonic() - start)

    @property
    def _may_have_collectives(self) -> bool:
        return self.info.has_effects and ranks.has_peers()

    @property
    def _may_rehearse(self) -> bool:
        return self.session.falls_back and self.info.can_be_rehearsed

    def made(self, compiled: Code, inputs: Sequence[Any], region: Region | None) -> Any:
        """Runs compiled code once on the program's own tensors, as it would run unwatched.

        Returns the result that the program is to get.
        """
        reference, subject = self.reference, self.history.subject
        faults: list[Fault] = []
        self._is_in_a_region = region is not None
        if self._may_rehearse and (self._may_have_collectives or self.info.writes_with_history):
            with self.guard(subject), discarding_errors("a rehearsal"):
                (faults, _), rehearsal = rehearsed(self.session, self.history, reference)
            if faults:
                self.session.count(compiled_calls=1)
                self._fall_back(self._found(faults, rehearsal), rehearsal, sent=[])
                return self._in_eager(inputs, region)
        tap = Tap(reference.named(inputs)) if reference.trained else None
        before, result = _as_autograd_has_them(inputs), None
        op_interceptors.recall()
        try:
            with effects.switched(reference.tape):
                result = compiled(*inputs)
        except Exception as error:
            with self.guard(subject):
                faults = self._crashed(error)
            if faults:
                self._found(faults, reference)
            if not (faults and self.session.falls_back):
                raise
        else:
            with self.guard(subject):
                faults = self._returned(inputs, result, tap)
        if not faults:
            return result
        report = self._found(faults, reference)
        if not (self.session.falls_back or self.session.stops_at(report)):
            return result
        del result
        with aside():
            reference.undo(inputs)
        if not self.session.falls_back:
            raise LayoutError(report)
        if before != _as_autograd_has_them(inputs):
            policy.give_up(report, Unchecked("the call has changed an input beyond its values"))
        self._fall_back(report, reference, sent=faults)
        return self._in_eager(inputs, region, from_the_tape=reference.tape is not None)

    def _in_eager(
        self, inputs: Sequence[Any], region: Region | None, from_the_tape: bool = False
    ) -> Any:
        if region:
            region.forget_since()
        form = self._fallback.form_in(region)
        assert form
        return self.reference.from_the_tape(form, inputs) if from_the_tape else form(*inputs)

    def _found(self, faults: list[Fault], reference: Reference) -> Report:
        with aside():
            return self.history.found(self.session, faults[0], reference)

    def _fall_back(self, report: Report, reference: Reference, sent: Sequence[Fault]) -> None:
        """Has the graph run in eager from now on. The tape is dropped if eager can do without.

        The faults that are `sent` have happened in a real call.
        """
        try:
            with aside():
                trained = reference.trained
                seeds = ANY_SEEDS if trained else None
                if is_repeatable := reference.is_repeatable(seeds, trained):
                    reference.tape = None
                policy.need_nothing_sent(reference, sent)
                if self._fallback.is_in_eager:
                    return
                form = policy.with_the_ranks_numbers(self.info, reference)
                if not is_repeatable:
                    form = policy.in_the_ranks_order(
                        form, self.info, reference, self._is_in_a_region
                    )
                self._fallback.to_eager(self.session, reference, form, is_repeatable)
        except Exception as error:
            policy.give_up(report, error)

    def _crashed(self, error: Exception) -> list[Fault]:
        """Returns the fault that an error of compiled code is, if eager does not raise."""
        is_no_fault = torch_errors.ends_a_recompute(error) or torch_errors.is_out_of_memory(error)
        if is_no_fault or isinstance(error, LayoutError):
            return []
        if limit := limit_behind(error):  # such as the interpreter's budget
            raise limit
        self.reference.run()
        self.session.count(compiled_calls=1)
        return [Fault("crash", torch_errors.brief(error))]

    def _returned(self, inputs: Sequence[Any], result: Any, tap: Tap | None) -> list[Fault]:
        reference = self.reference
        reference.note_draws(got := reference.shown_by(inputs, result))
        self._judge = Judge(self.session, self.history, reference.is_random)
        self._judge.keeps_eagers = self.keeps_eagers
        ends = {**got.ends, **reference.named(inputs)}
        judgement = self._judge(got, GraphRunner(reference))
        self.session.count(compiled_calls=int(judgement.counts))
        # A region's recompute updates its inputs once more, in the midst of backward.
        guarded = {} if self._is_in_a_region else reference.not_borrowed(inputs)
        is_right = judgement.is_whole and not judgement.faults
        if tap and is_right and tap.attach(ends, guarded, self):
            self.awaits_backward = True
            self.session.count(awaiting_backward=1)
        return judgement.faults

    def take_eagers(self) -> Run | None:
        """Returns eager's forward once, if this `keeps_eagers` and it had its own numbers."""
        eagers, self._judge.eagers = self._judge.eagers, None
        return eagers

    # What the tap calls.

    def guard_backward(self) -> Any:
        self.expect_no_backward()
        return self.guard(f"the gradients of {self.history.subject}")

    def expect_no_backward(self) -> None:
        if self.awaits_backward:
            self.awaits_backward = False
            self.session.count(awaiting_backward=-1)

    def before_backward(self, seeds: Seeds) -> effects.Tape | None:
        """Returns the tape for compiled code. After a fault, eager makes the collectives for it."""
        reference, trained = self.reference, self.reference.trained
        faults: list[Fault] = []
        if self._may_rehearse and self._may_have_collectives:
            with discarding_errors("a rehearsal"):
                (faults, _), rehearsal = rehearsed(
                    self.session, self.history, reference, seeds, trained
                )
        if not faults:
            return reference.tape
        report = self._found(faults, rehearsal)
        self._fall_back(report, rehearsal, sent=[])
        try:
            self._rehearsed = reference.gradients(seeds, trained, live=True)
        except Exception as error:
            policy.give_up(report, error)
        return effects.Tape(dry=True)

    def updated_in_backward(self, seeds: Seeds, wanted: Collection[str]) -> set[str]:
        return self.reference.updated_in_backward(seeds, wanted)

    def after_backward(self, backward: Backward) -> Gradients | None:
        """Returns the gradients that the program is to get in place of compiled code's."""
        self.history.had_backward = True
        if rehearsed := self._rehearsed:
            self._rehearsed = None
            self.session.count(backward_calls=1)
            return rehearsed
        reference, seeds, wanted = self.reference, backward.seeds, list(backward.found)
        if name := next(iter(backward.spoilt), None):
            faults = [Fault("values", f"backward has overwritten {name}", argument=name)]
            self.session.count(backward_calls=1)
        else:
            got = gradients_of(backward.found, reference.named(reference.inputs))
            judgement = self._judge(got, GraphRunner(reference, seeds, wanted))
            self.session.count(backward_calls=int(judgement.counts))
            faults = judgement.faults
        if not faults:
            return None
        report = self._found(faults, reference)
        if not self.session.falls_back:
            if self.session.stops_at(report):
                raise LayoutError(report)
            return None
        self._fall_back(report, reference, sent=faults)
        try:
            return backward.checked(reference.gradients(seeds, wanted, live=False))
        except Exception as error:
            policy.give_up(report, error)
