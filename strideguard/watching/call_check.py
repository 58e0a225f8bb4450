"""Sets one real call of a graph, and later its backward, against eager."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..blame import diagnosis
from ..compare import doubts
from ..compare.compare import Comparison, compare
from ..compare.evidence import Proven
from ..compare.runs import Run
from ..process import ranks, torch_errors
from ..process.errors import Unchecked
from ..process.torch_errors import brief
from ..replay.graph import GraphRunner, Reference, aside, gradients_of
from ..replay.graph_info import GraphInfo
from ..replay.rng import RngReplay
from ..report.reasons import Note, Reason
from ..report.report import Fault, LayoutError, Report
from .gradients import Tap
from .session import Session


@dataclasses.dataclass
class History:
    """What a graph's earlier calls have shown."""

    subject: str
    # Whether compiled code draws random numbers as `RngReplay` does, or by ATen's kernels. The
    # likelier answer comes first.
    guesses: list[bool]
    faults: dict[str, Fault] = dataclasses.field(default_factory=dict)  # by kind
    proven: Proven = dataclasses.field(default_factory=dict)
    recompile: list[Fault] | str | None = None  # its differences, or why there is none
    overflows: int = 0  # the calls whose checks showed nothing for that reason


class CallCheck:
    def __init__(
        self,
        session: Session,
        info: GraphInfo,
        history: History,
        inputs: Sequence[Any],
        compiled: Callable[..., Any],
    ) -> None:
        self.session, self.info, self.history = session, info, history
        self.reference = Reference(info, inputs, compiled)
        self._tap: Tap | None = Tap(self._named(inputs)) if torch.is_grad_enabled() else None
        self._rng = RngReplay(info.by_triton)
        self._is_random = self._had_backward = False

    def _named(self, inputs: Sequence[Any]) -> dict[str, Tensor]:
        return {n: t for n, t in zip(self.info.names, inputs, strict=True) if isinstance(t, Tensor)}

    def _note(self, reason: Reason, text: str) -> None:
        self.session.note(Note(reason, self.history.subject, text))

    def crashed(self, error: Exception) -> None:
        """Judges an error of compiled code.

        The error goes on to the program. It is a fault if eager does not raise.
        """
        is_no_fault = torch_errors.ends_a_recompute(error) or torch_errors.is_out_of_memory(error)
        if not (is_no_fault or isinstance(error, LayoutError)):
            self.reference.run()
            self.session.count(compiled_calls=1)
            self._found(Fault("crash", brief(error)))

    def returned(self, inputs: Sequence[Any], result: Any) -> None:
        tap, self._tap = self._tap, None
        self._is_random = self.reference.has_drawn()
        got = self.reference.shown_by(inputs, result)
        ends = {**got.outputs, **self._named(inputs)}
        for gap in got.not_compared:
            self._note(gap.reason, gap)
        fault, is_whole = self._first_fault(got.detached(), GraphRunner(self.reference))
        self.session.count(compiled_calls=int(is_whole or bool(fault)))
        if fault:
            report = self._found(fault)
            if self.session.stops_at(report):
                self.reference.put_back(inputs)
                raise LayoutError(report)
        elif tap and torch._dynamo.config.compiled_autograd:
            self._note(Reason.UNSUPPORTED, "its gradients, under compiled autograd")
        elif (
            tap and is_whole and tap.attach(ends, self.reference.tape, self._guard, self._backward)
        ):
            self.session.count(awaiting_backward=1)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        if not self._had_backward:
            self._had_backward = True
            self.session.count(awaiting_backward=-1)
        with self.session.guarding(f"the gradients of {self.history.subject}"), aside():
            yield

    def _backward(
        self, seeds: dict[str, Tensor], found: dict[str, Tensor | None], spoilt: list[str]
    ) -> None:
        fault: Fault | None
        if spoilt:
            is_whole, fault = (
                True,
                Fault("values", f"backward has overwritten {spoilt[0]}", argument=spoilt[0]),
            )
        else:
            got = gradients_of(found, self._named(self.reference.inputs))
            fault, is_whole = self._first_fault(
                got, GraphRunner(self.reference, seeds, list(found))
            )
        self.session.count(backward_calls=int(is_whole or bool(fault)))
        if fault and self.session.stops_at(report := self._found(fault)):
            raise LayoutError(report)

    def _compare(self, got: Run, runner: GraphRunner) -> Comparison:
        want = runner.eager()
        if torch.float16 in self.info.dtypes and doubts.overflows_float16(want):
            self._overflowed("they overflow float16")
        ignore = ["strides"] if self.info.is_padded else []
        comparison = compare(runner, want, got, ignore, self.history.proven)
        if comparison.inconclusive(doubts.overflow):
            self._overflowed("huge numbers among the inputs spoil the results")
        for fault in comparison.faults.copy():
            if fault.kind == "strides" and fault.argument in self.info.without_strides:
                comparison.faults.remove(fault)
                text = f"the strides of {fault.argument}, which in eager depend on the data"
                self._note(Reason.INCONCLUSIVE, text)
        return comparison

    def _overflowed(self, how: str) -> NoReturn:
        self.history.overflows += 1
        raise Unchecked(f"in a call {how} in eager")

    def _guessing(self, got: Run, runner: GraphRunner) -> Comparison:
        """Compares under the guess that leaves no difference, or else under the likeliest."""
        guesses, failed = self.history.guesses, None
        for guess in guesses[: 1 if self.history.recompile is not None else None]:
            self.reference.rng = rng = self._rng if guess else None
            comparison = self._compare(got, runner)
            if not (comparison.faults or comparison.inconclusive()):
                guesses.sort(key=lambda each: each is not guess)
                return comparison
            failed = failed or (rng, comparison)
        assert failed
        self.reference.rng, comparison = failed
        return comparison

    def _first_fault(self, got: Run, runner: GraphRunner) -> tuple[Fault | None, bool]:
        """Returns it, and whether all of the run could be compared."""
        if tape := self.reference.tape:
            got.values.update({("values", name): t for name, t in tape.arguments().items()})
        comparison = (self._guessing if self._is_random else self._compare)(got, runner)
        if comparison.faults or not comparison.inconclusive():
            return next(iter(comparison.faults), None), True
        if not (self._is_random and (names := comparison.inconclusive(doubts.random_numbers))):
            for gap in comparison.notes:
                self._note(gap.reason, gap)
            return None, False
        found = self._recompile()
        if found and not isinstance(found, str):
            fault = comparison.doubtful[names[0]].with_verdict_of(found[0])
            return dataclasses.replace(fault, kind=found[0].kind), True
        recompile = "deterministic recompile"
        verdict = f"no {recompile} could be checked: {found}" if found else f"a {recompile} agrees"
        text = f"{', '.join(names[:3])}, whose random numbers could not be repeated; {verdict}"
        self._note(Reason.INCONCLUSIVE, text)
        return None, False

    def _recompile(self) -> list[Fault] | str:
        if self.history.recompile is None:
            self._say(
                f"{self.history.subject} differs from eager, perhaps only in its random numbers; "
                f"recompiling it deterministically to find out, for at most {diagnosis.SECONDS} s"
            )
            try:
                found = diagnosis.differences_when_deterministic(
                    self.info, self.reference, self.session.interpret
                )
                self.history.recompile = found
            except Unchecked as why:
                self.history.recompile = str(why)
        return self.history.recompile

    def _say(self, text: str) -> None:
        if self.session.tells:
            ranks.say(text)

    def _found(self, fault: Fault) -> Report:
        """Tell a fault that is new to the graph, and only then look for its cause."""
        history = self.history
        if fault.kind not in history.faults:
            fault.source = self.info.source_of(fault.argument)
            fault.seen_with = list(filter(None, [ranks.name()]))
            history.faults[fault.kind] = fault
            is_first = self.session.announce(history.subject, fault)
            if is_first or self.session.raises:
                self._blame(fault, self._say if is_first else lambda _: None)
        report = Report(history.subject, [history.faults[fault.kind]], ["a call of the program's"])
        self.session.keep(report)
        return report

    def _blame(self, fault: Fault, say: Any) -> None:
        say(f"looking for the guilty op, which takes compiles: at most {diagnosis.SECONDS} s")
        why = "a fresh compile does not show the fault, which may depend on the calls before"
        try:
            for known in diagnosis.blamed(fault, self.info, self.reference, self.session.interpret):
                if self.history.faults[fault.kind] is fault:
                    say(f"the guilty op is {known.op}, at {known.source}")
                self.history.faults[fault.kind], why = known, ""
        except Exception as error:
            why = str(error) if isinstance(error, Unchecked) else brief(error)
        if (known := self.history.faults[fault.kind]) is fault:
            say(f"no op was found: {why}")
        else:
            say(f"{known}" + (f"\n  no patch was found: {why}" if why else ""))
