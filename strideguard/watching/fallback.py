"""The form in which a graph runs after a fault: in eager, or repaired around the guilty op."""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from ..graphs.autocast import with_blocks
from ..graphs.captured import name_of, source_of
from ..graphs.pieces import split_around
from ..intercept import op_interceptors
from ..intercept.graphs import Code
from ..process import gpu, ranks
from ..process.errors import discarding_errors
from ..process.torch_errors import brief
from ..replay.graph import ANY_SEEDS, Reference, aside
from ..replay.setting import Setting
from ..report.report import count
from .history import History
from .regions import Region
from .rehearsal import rehearsed
from .session import Session

REPAIR = "strideguard_repair"  # the backend of a repair's pieces, which are watched as a whole
_MOST_TIMINGS, _TIMING_SECONDS = 5, 1


def _compiled(piece: GraphModule, setting: Setting, dynamic: bool) -> Code:
    config = {**setting.config, "fallback_random": True}

    def backend(gm: GraphModule, inputs: Any) -> Any:
        if setting.backend == "inductor":
            return torch._inductor.compile_fx.compile_fx(gm, inputs, config_patches=config)
        return torch._dynamo.lookup_backend(setting.backend)(gm, inputs)

    backend.__name__ = REPAIR
    compiled = torch.compile(with_blocks(piece).forward, backend=backend, dynamic=dynamic or None)

    def run(*args: Any) -> Any:
        # Dynamo guards on this flag, which a check has off. Compiled code has no use for the cache.
        before = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            return compiled(*args)
        finally:
            torch.set_autocast_cache_enabled(before)

    return run


def _seconds(reference: Reference, code: Code) -> float:
    """Times a forward on copies: the shortest of a few."""
    times: list[float] = []
    is_eager = code is not reference.compiled

    def timed(*inputs: Any) -> Any:
        gpu.synchronise()
        start, result = time.perf_counter(), code(*inputs)
        gpu.synchronise()
        times.append(time.perf_counter() - start)
        return result

    op_interceptors.recall()
    while len(times) < _MOST_TIMINGS and sum(times) < _TIMING_SECONDS:
        reference.with_code(timed).for_a_rehearsal().rehearse(in_eager=is_eager)
    return min(times)


class Fallback:
    def __init__(self, history: History) -> None:
        self._history, self._info = history, history.info
        self.form: Code | None = None
        self.repair: History | None = None  # while the form is a repair
        self._compiled_seconds: float | None = None
        self._attempts: Iterator[list[str]] | None = None
        self._may_be_repaired = False
        self._in_regions: weakref.WeakKeyDictionary[Any, Code] = weakref.WeakKeyDictionary()

    def form_in(self, region: Region | None) -> Code | None:
        """Returns the form for a call, or None for the graph's own compiled code."""
        if region and region.is_recompute:
            return self._in_regions.get(region.frame)
        if region and self.form:
            self._in_regions[region.frame] = self.form
        return self.form

    def _cost(self, reference: Reference, form: Code) -> str:
        with discarding_errors("timing a graph"):
            if self._compiled_seconds:
                ratio = _seconds(reference, form) / self._compiled_seconds
                return f"its forward takes {ratio:.1f} times as long as compiled"
        return "that costs what compiling had gained"

    @property
    def is_in_eager(self) -> bool:
        return self.form is not None and self.repair is None

    def to_eager(
        self, session: Session, reference: Reference, form: Code, is_repeatable: bool
    ) -> None:
        """A repair could keep neither the order of collectives nor the other ranks' numbers."""
        info, was_repaired = self._info, self.repair is not None
        with discarding_errors("timing a graph"):
            if self.form is None and info.can_be_rehearsed:
                self._compiled_seconds = _seconds(reference, reference.compiled)
        self.form, self.repair = form, None
        self._may_be_repaired = is_repeatable and form is info.in_eager and not info.is_a_package
        why = ", since its repair is wrong too" if was_repaired else ""
        session.say(
            f"the program gets eager's results: {self._history.subject} now runs wholly in eager"
            f"{why}; {self._cost(reference, form)}"
        )

    def _to_leave_out(self) -> Iterator[list[str]]:
        """Yields the guilty op's calls on its line, and then all of them."""
        assert self._history.guilty
        (fault, called), steps = self._history.guilty, self._info.captured.steps
        calls = [node for node in steps if name_of(node) == called]
        on_the_line = [node for node in calls if source_of(node) == fault.source]
        for nodes in [on_the_line, calls] if len(on_the_line) < len(calls) else [calls]:
            if 0 < len(nodes) < len(steps):
                yield [node.name for node in nodes]

    def _passes(self, session: Session, history: History, reference: Reference) -> bool:
        wanted = reference.trained
        for seeds in [None, ANY_SEEDS] if wanted else [None]:
            faults, is_whole = rehearsed(session, history, reference, seeds, wanted).judgement
            if faults or not is_whole:
                return False
        return True

    def try_to_repair(self, session: Session, inputs: Sequence[Any]) -> History | None:
        """Once blame has found the op, recompiles the rest. Returns the repair, if it is new."""
        history, info = self._history, self._info
        if self.repair or not (self._may_be_repaired and history.guilty) or gpu.is_capturing():
            return None
        self._attempts = self._attempts or self._to_leave_out()
        names, op = next(self._attempts, None), history.guilty.fault.op
        if names and 2 * history.compile_seconds > ranks.patience():
            session.say(f"{history.subject} stays in eager: the ranks would not wait for a compile")
            names = None
        if names is None:
            self._may_be_repaired = False
            return None
        dynamic = any(getattr(fake, "_has_symbolic_sizes_strides", False) for fake in info.fakes)
        wrap = functools.partial(_compiled, setting=info.setting, dynamic=dynamic)
        repair, outcome = History(info, is_of_a_repair=True), "it does not pass its checks"
        try:
            with aside():
                form, pieces = split_around(info.captured.gm, names, wrap)
                reference = Reference(info, inputs, form)
                if self._passes(session, repair, reference):
                    self.form, self.repair = form, repair
                    outcome = self._cost(reference, form)
        except Exception as error:
            outcome = f"it fails with {brief(error)}"
        left = f"{count(names, 'call')} of {op} left to eager"
        if self.repair:
            text = f"now runs recompiled, in {count(pieces, 'piece')}, with {left}; {outcome}"
        else:
            text = f"stays in eager: recompiled with {left}, {outcome}"
        session.say(f"{history.subject} {text}")
        return self.repair
