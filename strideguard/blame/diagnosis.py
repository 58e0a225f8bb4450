"""The compiles that follow a difference in a job. They run beside it, within a time limit.

A fork has all of the job's state. Where there can be none, as on a GPU, a new process gets the
graph and its inputs, and what that cannot do is left for the job's own process, after the job.
"""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch.fx import GraphModule

from ..graphs.captured import Captured, fill_in_values
from ..graphs.dropout import graph_without_dropout
from ..graphs.portable import Portable
from ..process import source, threads
from ..process.busy import checking
from ..process.errors import OutOfTime, Unchecked
from ..process.forking import can_fork
from ..process.isolate import Died, beside
from ..process.payload import Needs, Payload
from ..replay.graph import Reference
from ..replay.graph_info import GraphInfo
from ..replay.local import localised
from ..replay.setting import Setting
from ..report.reasons import why
from ..report.report import Fault
from ..tensors.storage import storage_id
from ..tensors.subclasses import parts
from .bisection import Blamed, blame_graph
from .trial import OF_RESULTS, trial

SECONDS = 300  # for blame, and again for a recompile before it
_MOST_RESULTS = 4  # the recompile's, blame's two, and the end


class Recompiled(NamedTuple):
    """What a graph has shown when compiled again, with eager's random numbers or no dropout."""

    differences: list[Fault]


Result = Recompiled | Blamed


def _wrong_numbers(part: GraphModule, graph: Captured, setting: Setting) -> list[Fault]:
    """Returns the differences in a part's values.

    Any other failure may come from the cut, and is left to the whole graph.
    """
    try:
        outcome = trial(part, graph.calls, setting, ignore=OF_RESULTS)
    except Unchecked:
        return []
    return [] if outcome.error else outcome.differences


def _recompiled(graph: Captured, setting: Setting) -> Recompiled:
    """Wrong numbers in a beginning of the graph settle it, where a whole model takes too long."""
    calm = dataclasses.replace(graph, gm=graph_without_dropout(graph.gm))
    for _, part in calm.parts():
        if wrong := _wrong_numbers(part, graph, setting):
            return Recompiled(wrong)
    for gm in dict.fromkeys([graph.gm, calm.gm]):
        outcome = trial(gm, graph.calls, setting)
        if outcome.differences or not outcome.is_inconclusive:
            return Recompiled(outcome.differences)
    raise Unchecked("they differ from eager's even then")


def _graph_of(info: GraphInfo, reference: Reference) -> Captured:
    """Returns a graph that can be compiled on its own, with the call. It copies no memory."""
    graph, inputs = dataclasses.replace(info.captured, calls=[]), reference.inputs
    with reference.as_then():
        if info.has_wrappers or not reference.is_repeatable():
            graph, inputs = localised(info.in_eager, inputs)
        graph.keep(inputs, lent=set(map(storage_id, parts(inputs))))
    return graph


@dataclasses.dataclass
class _Shipped:
    graph: Portable
    inputs: tuple[Any, ...]
    grad: bool

    def __call__(self) -> Captured:
        fill_in_values(gm := self.graph.opened(), self.inputs)
        return Captured(gm, [], [(self.inputs, {})], self.grad)


@dataclasses.dataclass
class _Work:
    """Each call returns the next result, or None at the end, or Unchecked."""

    graph: Callable[[], Captured]
    setting: Setting
    fault: Fault
    is_in_doubt: bool
    seconds: float
    results: Iterator[Result] | None = None

    def _from_now(self) -> Setting:
        return dataclasses.replace(self.setting, deadline=time.monotonic() + self.seconds)

    def _steps(self) -> Iterator[Result]:
        graph, fault = self.graph(), dataclasses.replace(self.fault)
        if self.is_in_doubt:
            yield (recompiled := _recompiled(graph, self._from_now()))
            if not recompiled.differences:
                return
            fault = as_recompiled(fault, recompiled)
        yield from blame_graph(fault, graph, self._from_now())

    def __call__(self, _: int) -> Result | Unchecked | None:
        self.results = self.results or self._steps()
        try:
            with checking():
                return next(self.results, None)
        except OutOfTime:
            return _late()
        except Exception as error:
            return Unchecked(why(error))


def _late() -> Unchecked:
    return Unchecked(f"{SECONDS} s were not enough")


def as_recompiled(fault: Fault, recompiled: Recompiled) -> Fault:
    """Returns a difference among random results, with the verdict that the recompile has got."""
    first = recompiled.differences[0]
    return dataclasses.replace(fault.with_verdict_of(first), kind=first.kind)


def _needs(gm: GraphModule) -> Needs:
    graphs = (each.graph for each in gm.modules() if isinstance(each, GraphModule))
    ops = source.custom_ops([node.target for graph in graphs for node in graph.nodes])
    functions = [f for op in ops for f in (source.kernel_of(op), source.backward_of(op)) if f]
    return Needs([module for op in ops for module in source.modules_of(op)], functions)


class Diagnosis:
    """Its results are handed on as they come, from a thread of ours."""

    def __init__(
        self,
        fault: Fault,
        is_in_doubt: bool,
        on_result: Callable[[Result], None],
        on_end: Callable[[str], None],
    ) -> None:
        """If the fault `is_in_doubt`, a recompile comes first. `on_end` is given any obstacle."""
        self._fault, self._is_in_doubt = dataclasses.replace(fault), is_in_doubt
        self._on_result, self._on_end = on_result, on_end
        self._has_answered, self._has_ended = threading.Event(), threading.Event()
        self._for_later: Payload | None = None

    def start(self, info: GraphInfo, reference: Reference, interpret: bool, now: bool) -> None:
        """With `now`, the job waits anyway, and so its own process may stand in for a fork."""
        config = {**info.setting.config, "compile_threads": 1}
        setting = dataclasses.replace(info.setting, interpret=interpret, config=config)
        work = self._work(lambda: _graph_of(info, reference), setting)
        try:
            with reference.as_then(), reference.rewound():  # tracing the graph may draw
                if can_fork():
                    self._follow(work)
                elif now:
                    self._here(work)
                else:
                    self._ship(work.graph(), setting.plain(), reference)
        except Exception as error:
            self._end(why(error))

    def _work(self, graph: Callable[[], Captured], setting: Setting) -> _Work:
        return _Work(graph, setting, self._fault, self._is_in_doubt, SECONDS)

    def _ship(self, graph: Captured, setting: Setting, reference: Reference) -> None:
        shipped = _Shipped(Portable.of(graph.gm), graph.calls[0][0], graph.grad)
        self._for_later = Payload(self._work(shipped, setting), _needs(graph.gm))
        if reference.has_room_beside():
            self._follow(self._for_later)
        else:
            self._end("")

    def _follow(self, work: _Work | Payload) -> None:
        results = beside(work, _MOST_RESULTS, SECONDS * (1 + self._is_in_doubt))
        threading.Thread(
            target=self._read, args=[results], name=threads.THREAD, daemon=True
        ).start()

    def _here(self, work: _Work) -> None:
        work.setting = dataclasses.replace(work.setting, alone=threads.is_alone())
        self._read(work(n) for n in range(_MOST_RESULTS))

    def _read(self, results: Generator[Result | Died | Unchecked | None, None, None]) -> None:
        obstacle = ""
        try:
            for result in results:
                if isinstance(result, Died):
                    is_late = result.kind == "hang"
                    raise _late() if is_late else Unchecked(f"its process ended: {result.how}")
                if isinstance(result, Unchecked):
                    raise result
                if result is None:
                    break
                if isinstance(result, Blamed) or not result.differences:
                    self._for_later = None
                self._on_result(result)
                self._has_answered.set()
        except Exception as error:
            obstacle = why(error)
        results.close()
        self._end(obstacle)

    def _end(self, obstacle: str) -> None:
        if not self._for_later:
            self._on_end(obstacle)
        self._has_answered.set()
        self._has_ended.set()

    def wait(self, seconds: float, for_all: bool = True) -> bool:
        """Waits for its end, or for its first result. Returns whether that has come."""
        event = self._has_ended if for_all else self._has_answered
        return event.wait(min(seconds, threading.TIMEOUT_MAX))

    @property
    def is_over(self) -> bool:
        return self._has_ended.is_set() and not self._for_later

    def finish(self, seconds: float) -> None:
        """Waits. Then it does in this process what a new one had no room for, or has not found."""
        if self.wait(max(seconds, 0)) and self._for_later and seconds >= SECONDS:
            payload, self._for_later = self._for_later, None
            try:
                with ExitStack() as stack:
                    self._here(payload.open_here(stack))
            except Exception as error:
                self._end(why(error))
