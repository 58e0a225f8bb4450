"""Compares a run of a graph with eager, which is given the same random numbers if it can be."""

from __future__ import annotations

from typing import NamedTuple, NoReturn

import torch

from ..blame.diagnosis import as_recompiled
from ..compare import doubts
from ..compare.compare import Comparison, compare
from ..compare.runs import Run
from ..process.errors import Unchecked, discarding_errors
from ..replay.graph import GraphRunner
from ..replay.rng import RngReplay
from ..report.reasons import Note, Reason
from ..report.report import Fault
from .history import History
from .session import Session


class Judgement(NamedTuple):
    faults: list[Fault]
    is_whole: bool  # all of the run could be compared

    @property
    def counts(self) -> bool:
        return self.is_whole or bool(self.faults)


class Judge:
    """Of one call's forward and backward."""

    def __init__(self, session: Session, history: History, is_random: bool) -> None:
        self._session, self._history, self._info = session, history, history.info
        self._is_random = is_random
        self._rng: RngReplay | None = None
        self.keeps_eagers = False
        self.eagers: Run | None = None  # its forward, with its own random numbers

    def note(self, reason: Reason, text: str) -> None:
        self._session.note(Note(reason, self._history.subject, text))

    def _overflowed(self, how: str) -> NoReturn:
        self._history.overflows += 1
        raise Unchecked(f"in a call {how} in eager")

    def _compare(self, got: Run, runner: GraphRunner) -> Comparison:
        want, info = runner.eager(), self._info
        if runner.seeds is None and runner.reference.rng is None and self.keeps_eagers:
            self.eagers = want
        if torch.float16 in info.dtypes and doubts.overflows_float16(want):
            self._overflowed("they overflow float16")
        if runner.seeds is not None and want.plain != got.plain:
            raise Unchecked("a gradient has another type, or other placements, than in eager")
        comparison = compare(
            runner, want, got, info.not_compared, self._history.proven, uses_up=True
        )
        if comparison.inconclusive(doubts.overflow):
            self._overflowed("huge numbers among the inputs spoil the results")
        for fault in comparison.faults.copy():
            if fault.kind == "strides" and fault.argument in info.without_strides:
                comparison.faults.remove(fault)
                text = f"the strides of {fault.argument}, which in eager depend on the data"
                self.note(Reason.INCONCLUSIVE, text)
        return comparison

    def _replay(self, runner: GraphRunner) -> RngReplay:
        if self._rng is None:
            self._rng, info = RngReplay(self._info.by_triton, runner.reference.masks), self._info
            if info.may_draw_by_aten and info.may_run_again and not runner.reference.tape:
                with discarding_errors("a run that records random numbers"):
                    runner.reference.record_draws(self._rng)
        return self._rng

    def _guessing(self, got: Run, runner: GraphRunner) -> Comparison:
        """Compares under the guess that leaves no difference, or else under the likeliest."""
        guesses, failed, reference = self._history.guesses, None, runner.reference
        for guess in guesses[: 1 if self._history.recompiled is not None else None]:
            reference.rng = rng = self._replay(runner) if guess else None
            comparison = self._compare(got, runner)
            if not (comparison.faults or comparison.inconclusive()):
                guesses.sort(key=lambda each: each is not guess)
                return comparison
            failed = failed or (rng, comparison)
        assert failed
        reference.rng, comparison = failed
        return comparison

    def __call__(self, got: Run, runner: GraphRunner) -> Judgement:
        for gap in got.not_compared:
            self.note(gap.reason, gap)
        if tape := runner.reference.tape:
            got.values.update({("values", name): t for name, t in tape.arguments().items()})
        comparison = (self._guessing if self._is_random else self._compare)(got.detached(), runner)
        if comparison.faults or not comparison.inconclusive():
            return Judgement(comparison.faults, True)
        if not (self._is_random and (names := comparison.inconclusive(doubts.random_numbers))):
            for gap in comparison.notes:
                self.note(gap.reason, gap)
            return Judgement([], False)
        doubtful = [comparison.doubtful[name] for name in names]
        found = self._history.settle(self._session, doubtful[0], runner.reference)
        if not isinstance(found, str) and found.differences:
            return Judgement([as_recompiled(fault, found) for fault in doubtful], True)
        recompile = "deterministic recompile"
        is_open = isinstance(found, str)
        verdict = (
            f"no {recompile} could be checked: {found}" if is_open else f"a {recompile} agrees"
        )
        text = f"{', '.join(names[:3])}, whose random numbers could not be repeated; {verdict}"
        self.note(Reason.INCONCLUSIVE, text)
        return Judgement([], False)
