"""One compile of a function, and its calls set against eager."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from ..compare import doubts
from ..compare.compare import compare
from ..compare.runs import Run
from ..graphs.dropout import without_dropout
from ..process.errors import FailsInEager, NoMemory, OutOfTime, Unchecked
from ..process.torch_errors import brief, is_out_of_memory
from ..replay.compilers import Backend, Compiled, Exported
from ..replay.function import FunctionRunner, Program
from ..replay.setting import Setting
from ..report.reasons import Note, Reason
from ..report.report import Fault
from ..tensors.calls import Call
from ..tensors.copies import copied
from ..tensors.variation import PLAIN, Variation

OF_RESULTS = ("strides", "aliasing")
_CUDA_GRAPH_CALLS = 3  # the first warms up, the second records, and only then comes a replay


@dataclass
class Outcome:
    differences: list[Fault] = field(default_factory=list)  # in the first call that has any
    wrong_fakes: list[Fault] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    is_inconclusive: bool = False  # some value differs, but so does it between eager's runs
    is_random: bool = False  # and that is because the two sides drew other random numbers
    calls_made: int = 0
    graphs: int = 0
    error: Exception | None = None

    def shows(self, kind: str) -> bool:
        """Whether it goes wrong in the way of `kind`."""
        wanted = (kind,) if kind in OF_RESULTS else ("crash", "values", "mutation", "gradient")
        return any(fault.kind in wanted for fault in self.differences)


def trial(
    fn: Callable[..., Any],
    calls: list[Call],
    setting: Setting,
    ignore: Collection[str] = (),
    backend: Backend | None = None,
) -> Outcome:
    """Compile once, make the calls in order, and stop at the first that differs from eager."""
    outcome = _trial(fn, calls, setting, ignore, backend)
    if outcome.is_random and setting.alone:
        with without_dropout():
            outcome = _trial(fn, calls, setting, ignore, backend)
        outcome.notes.append(
            Note(
                Reason.UNSUPPORTED,
                "dropout, which was switched off: its mask depends on the layout",
            )
        )
    return outcome


def _trial(
    fn: Callable[..., Any],
    calls: list[Call],
    setting: Setting,
    ignore: Collection[str],
    backend: Backend | None,
) -> Outcome:
    if time.monotonic() > setting.deadline:
        raise OutOfTime
    outcome = Outcome()
    with setting.applied(), torch.no_grad() if setting.export else nullcontext():
        compiled = (
            Exported(fn, setting, calls) if setting.export else Compiled(fn, setting, backend)
        )
        skip: set[Any] = {*ignore, *(["strides"] if torch._inductor.config.pad_outputs else [])}
        turns = _CUDA_GRAPH_CALLS if setting.has_cuda_graphs else 1
        for turn, call in itertools.product(range(turns), calls):
            program = Program(fn, call)
            try:
                want = program.eager()
            except Exception as error:
                _excuse(error)
                raise FailsInEager(f"it fails in eager: {brief(error)}") from error
            outcome.wrong_fakes += program.watch.wrong_fakes
            outcome.notes += program.watch.not_compared + want.not_compared
            outcome.calls_made += not turn
            if setting.export:  # the package has its own copy of the module's state
                skip |= {k for k in want.values if k[0] == "mutation" and "args[" not in k[1]}
                skip.add("aliasing")
            run = functools.partial(_run, program, compiled, setting)
            try:
                got = run()
            except Exception as error:
                _excuse(error)
                outcome.differences, outcome.error = [Fault("crash", brief(error))], error
                break
            comparison = compare(FunctionRunner(program, run), want, got, skip)
            outcome.differences = comparison.faults
            outcome.notes += comparison.notes
            outcome.is_inconclusive |= bool(comparison.inconclusive())
            outcome.is_random |= bool(comparison.inconclusive(doubts.random_numbers))
            if outcome.differences:
                break
        outcome.graphs = compiled.graphs
        if compiled.graphs > outcome.calls_made:
            outcome.notes.append(
                Note(Reason.UNSUPPORTED, "the code between graph breaks, which runs eagerly")
            )
    return outcome


def _run(
    program: Program, compiled: Callable[..., Any], setting: Setting, vary: Variation = PLAIN
) -> Run:
    """Runs the compiled code. With `fallback_random`, Inductor draws eager's random numbers."""
    if setting.has_cuda_graphs:
        torch.compiler.cudagraph_mark_step_begin()
    with torch._inductor.config.patch({"fallback_random": True} if program.watch.is_random else {}):
        run = program.run(compiled, vary=vary)
    if setting.has_cuda_graphs:  # the next step overwrites this one's results
        run.values = copied(run.values)
    return run


def _excuse(error: BaseException) -> None:
    """Raise Unchecked if the error is a limit of the check, and no fault of the program."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, Unchecked):
            raise type(cause)(str(cause)) from error
        if isinstance(cause, torch._dynamo.exc.FailOnRecompileLimitHit):
            raise Unchecked("it recompiles so often that torch would fall back to eager") from error
        if is_out_of_memory(cause):
            raise NoMemory(f"it does not fit in memory: {brief(cause)}") from error
        cause = cause.__cause__ or cause.__context__


def fails(fn: Callable[..., Any], calls: list[Call], setting: Setting, kind: str) -> Outcome | None:
    """Returns the outcome, if it goes wrong in the way of `kind`."""
    try:
        outcome = trial(fn, calls, setting)
    except Unchecked:
        return None
    return outcome if outcome.shows(kind) else None
