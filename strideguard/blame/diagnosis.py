"""The compiles that follow a difference in a job, within a time limit and out of its way.

They run in a fork where that is safe. On a GPU they run in the job's own process, where a compile
that has begun cannot be stopped, and patches are switched only if there is no other thread.
"""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch.fx import GraphModule

from ..graphs.captured import Captured
from ..graphs.dropout import graph_without_dropout
from ..process.errors import OutOfTime, Unchecked
from ..process.forking import can_fork
from ..process.isolate import Died, isolated
from ..replay.graph import Reference
from ..replay.graph_info import GraphInfo
from ..replay.setting import Setting
from ..report.report import Fault
from .bisection import blame_graph
from .trial import OF_RESULTS, trial

SECONDS = 300  # well below the 10 minutes after which NCCL gives up on a rank
Steps = Callable[[Captured, Setting], Iterator[Any]]


def _carried_out(
    steps: Steps, info: GraphInfo, reference: Reference, interpret: bool
) -> Iterator[Any]:
    """Yields what the steps yield.

    Raises Unchecked if they cannot be taken, or not to their end.
    """
    if info.setting is None:
        raise Unchecked("its backend is not one of torch's")
    if reference.tape:
        reference.run(taped=False)  # raises for an op that may not run again
    forks, deadline = can_fork(), time.monotonic() + SECONDS
    setting = dataclasses.replace(
        info.setting,
        interpret=interpret,
        config={**info.setting.config, "compile_threads": 1},
        deadline=deadline,
        alone=forks or threading.active_count() == 1,
    )
    late = Unchecked(f"{SECONDS} s were not enough")
    graph = dataclasses.replace(info.captured, calls=[])
    with reference.as_then():
        graph.keep(reference.inputs)
    results = steps(graph, setting)

    def step(_: int) -> Any:
        try:
            with reference.as_then():
                return next(results, None)
        except (OutOfTime, Unchecked) as error:
            return late if isinstance(error, OutOfTime) else error

    turns = range(3)
    done = (
        isolated(step, turns, SECONDS, deadline=deadline)
        if forks
        else ((n, step(n)) for n in turns)
    )
    for _, result in done:
        if isinstance(result, Died):
            raise late if result.kind == "hang" else Unchecked(f"its process ended: {result.how}")
        if isinstance(result, Unchecked):
            raise result
        if result is None:
            return
        yield result


def blamed(fault: Fault, info: GraphInfo, reference: Reference, interpret: bool) -> Iterator[Fault]:
    """Yields the fault with its op, and then with its cure, if a fresh compile shows it too."""

    def steps(graph: Captured, setting: Setting) -> Iterator[Fault]:
        return blame_graph(dataclasses.replace(fault), graph, setting)

    return _carried_out(steps, info, reference, interpret)


def _wrong_numbers(part: GraphModule, graph: Captured, setting: Setting) -> list[Fault]:
    """Returns the differences in a part's values.

    Any other failure may come from the cut, and is left to the whole graph.
    """
    try:
        outcome = trial(part, graph.calls, setting, ignore=OF_RESULTS)
    except Unchecked:
        return []
    return [] if outcome.error else outcome.differences


def differences_when_deterministic(
    info: GraphInfo, reference: Reference, interpret: bool
) -> list[Fault]:
    """Returns the graph's differences when it is compiled again, with eager's random numbers or no
    dropout.

    Wrong numbers in a beginning of the graph settle it, where a whole model would take too long.
    """

    def steps(graph: Captured, setting: Setting) -> Iterator[list[Fault]]:
        calm = dataclasses.replace(graph, gm=graph_without_dropout(graph.gm))
        for _, part in calm.parts():
            if wrong := _wrong_numbers(part, graph, setting):
                yield wrong
                return
        for gm in dict.fromkeys([graph.gm, calm.gm]):
            outcome = trial(gm, graph.calls, setting)
            if outcome.differences or not outcome.is_inconclusive:
                yield outcome.differences
                return
        raise Unchecked("they differ from eager's even then")

    (found,) = _carried_out(steps, info, reference, interpret)
    return found
