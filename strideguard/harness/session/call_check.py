"""Sets one real call of a graph, and later its backward, against eager."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..core import chance, limits
from ..core.errors import Unchecked
from ..core.judge import Proven
from ..core.report import Fault, LayoutError, Report, brief
from ..core.runs import Run
from ..core.trees import tensors
from . import inquiry, overflow, ranks
from .draws import Draws
from .gradients import Tap
from .reference import Reference, aside, gradients_of
from .session import Session
from .survey import Survey


@dataclasses.dataclass
class History:
    """What a graph's earlier calls have shown."""

    subject: str
    # Whether compiled code draws random numbers as `Draws` does, or by ATen's kernels. The likelier
    # answer comes first.
    guesses: list[bool]
    faults: dict[str, Fault] = dataclasses.field(default_factory=dict)  # by kind
    proven: Proven = dataclasses.field(default_factory=dict)
    twin: list[Fault] | str | None = None  # its differences, or why there is none
    overflows: int = 0  # the calls whose checks showed nothing for that reason


class CallCheck:
    def __init__(
        self,
        session: Session,
        survey: Survey,
        history: History,
        inputs: Sequence[Any],
        compiled: Callable[..., Any],
    ) -> None:
        self.session, self.survey, self.history = session, survey, history
        self.reference = Reference(survey, inputs, compiled)
        self._tap: Tap | None = Tap(self._named(inputs)) if torch.is_grad_enabled() else None
        self._draws = Draws(survey.by_triton)
        self._is_random = self._had_backward = False

    def _named(self, inputs: Sequence[Any]) -> dict[str, Tensor]:
        return {
            n: t for n, t in zip(self.survey.names, inputs, strict=True) if isinstance(t, Tensor)
        }

    def _note(self, text: str) -> None:
        self.session.note(f"{self.history.subject}: {text}")

    def crashed(self, error: Exception) -> None:
        """The error goes on to the program. It is a fault if eager does not raise."""
        ends_a_recompute = type(error).__module__ == "torch.utils.checkpoint"
        if not (
            ends_a_recompute or isinstance(error, LayoutError) or limits.is_out_of_memory(error)
        ):
            self.reference.run()
            self.session.count(compiled_calls=1)
            self._found(Fault("crash", brief(error)))

    def returned(self, inputs: Sequence[Any], result: Any) -> None:
        tap, self._tap = self._tap, None
        self._is_random = self.reference.has_drawn()
        got = self.reference.shown_by(inputs, result)
        ends = {**got.outputs, **self._named(inputs)}
        for text in got.not_compared:
            self._note(text)
        fault, is_whole = self._first_fault(got.detached())
        self.session.count(compiled_calls=int(is_whole or bool(fault)))
        if fault:
            report = self._found(fault)
            if self.session.stops_at(report):
                self.reference.put_back(inputs)
                raise LayoutError(report)
        elif tap and torch._dynamo.config.compiled_autograd:
            self._note("its gradients, under compiled autograd")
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
            fault, is_whole = self._first_fault(got, seeds=seeds, wanted=list(found))
        self.session.count(backward_calls=int(is_whole or bool(fault)))
        if fault and self.session.stops_at(report := self._found(fault)):
            raise LayoutError(report)

    def _differences(self, got: Run, **how: Any) -> tuple[list[Fault], Run]:
        want = self.reference.run(**how)
        if torch.float16 in self.survey.dtypes and overflow.is_in_gradients(want):
            self._overflowed("they overflow float16")
        faults, judge = [], self.reference.judge(self.history.proven, **how)
        for fault in judge.differences(want, got):
            if fault.kind == "strides" and fault.argument in self.survey.without_strides:
                self._note(f"the strides of {fault.argument}, which in eager depend on the data")
            elif fault.kind != "strides" or not self.survey.is_padded:
                faults.append(fault)
        given = tensors([*self.reference.inputs, how.get("seeds")]) if faults else []
        if overflow.explains(faults, given, want, judge):
            self._overflowed("NaN or huge numbers among the inputs spoil the results")
        return faults, want

    def _overflowed(self, how: str) -> NoReturn:
        self.history.overflows += 1
        raise Unchecked(f"in a call {how} in eager")

    def _guessing(self, got: Run, **how: Any) -> tuple[list[Fault], Run]:
        """The differences under the guess that leaves none, or else under the likeliest."""
        guesses, failed = self.history.guesses, None
        for guess in guesses[: 1 if self.history.twin is not None else None]:
            self.reference.draws = draws = self._draws if guess else None
            faults, want = self._differences(got, **how)
            if not faults:
                guesses.sort(key=lambda each: each is not guess)
                return faults, want
            failed = failed or (draws, faults, want)
        assert failed
        self.reference.draws, faults, want = failed
        return faults, want

    def _first_fault(self, got: Run, **how: Any) -> tuple[Fault | None, bool]:
        """And whether all of the run could be compared."""
        reference = self.reference
        if reference.tape:
            got.values.update({("values", n): t for n, t in reference.tape.arguments().items()})
        faults, want = (self._guessing if self._is_random else self._differences)(got, **how)
        if not faults:
            return None, True
        again, judge = reference.run(reseed=True, **how), reference.judge(**how)
        if sure := chance.sure(faults, want, got, again, judge, self.survey.may_call_empty):
            return sure[0], True
        names = ", ".join(str(fault.argument) for fault in faults[:3])
        if not self._is_random:
            self._note(f"{names}, which changes from run to run in eager too, or with rounding")
            return None, False
        twin = self._twin()
        if twin and not isinstance(twin, str):
            return dataclasses.replace(faults[0], kind=twin[0].kind), True
        verdict = f"no twin could be checked: {twin}" if twin else "a twin agrees"
        self._note(f"{names}, whose random numbers could not be repeated; {verdict}")
        return None, False

    def _twin(self) -> list[Fault] | str:
        if self.history.twin is None:
            self._say(
                f"{self.history.subject} differs from eager, perhaps only in its random numbers; "
                f"compiling a twin to find out, for at most {inquiry.SECONDS} s"
            )
            try:
                found = inquiry.differences_of_a_twin(
                    self.survey, self.reference, self.session.interpret
                )
                self.history.twin = found
            except Unchecked as why:
                self.history.twin = str(why)
        return self.history.twin

    def _say(self, text: str) -> None:
        if self.session.tells:
            ranks.say(text)

    def _found(self, fault: Fault) -> Report:
        """Tell a fault that is new to the graph, and only then look for its cause."""
        history = self.history
        if fault.kind not in history.faults:
            fault.source = self.survey.source_of(fault.argument)
            fault.seen_with = list(filter(None, [ranks.name()]))
            history.faults[fault.kind] = fault
            is_first = self.session.announce(history.subject, fault)
            if is_first or self.session.raises:
                self._blame(fault, self._say if is_first else lambda _: None)
        report = Report(history.subject, [history.faults[fault.kind]], ["a call of the program's"])
        self.session.keep(report)
        return report

    def _blame(self, fault: Fault, say: Any) -> None:
        say(f"looking for the guilty op, which takes compiles: at most {inquiry.SECONDS} s")
        why = "a fresh compile does not show the fault, which may depend on the calls before"
        try:
            for known in inquiry.blamed(fault, self.survey, self.reference, self.session.interpret):
                if self.history.faults[fault.kind] is fault:
                    say(f"the guilty op is {known.op}, at {known.source}")
                self.history.faults[fault.kind], why = known, ""
        except Exception as error:
            why = str(error) if isinstance(error, Unchecked) else brief(error)
        if (known := self.history.faults[fault.kind]) is fault:
            say(f"no op was found: {why}")
        else:
            say(f"{known}" + (f"\n  no patch was found: {why}" if why else ""))
