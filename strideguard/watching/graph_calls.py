"""Stands between a compiled graph and its caller: checks the calls that are due, and after a fault
makes them in a form that is right.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from ..intercept.graphs import Code
from ..process import gpu
from ..process.busy import is_checking
from ..process.errors import Unchecked
from ..process.source import unprofiled
from ..replay.graph import Reference, aside
from ..replay.graph_info import GraphInfo
from .call_check import CallCheck
from .fallback import Fallback
from .history import History
from .regions import Region
from .schedule import Schedule
from .session import SESSIONS, Session


class WatchedGraph:
    def __init__(self, info: GraphInfo) -> None:
        self.info, self.history = info, History(info)
        self._schedule, self._fallback = Schedule(info, self.history), Fallback(self.history)
        # It is told of each checked call, with its inputs and its result.
        self.on_checked: Callable[[CallCheck, Sequence[Any], Any], None] | None = None
        self._began = time.monotonic()

    def take(self, compiled: Code) -> None:
        self._compiled = compiled
        self.history.compile_seconds = time.monotonic() - self._began
        self.info.read_settings()

    @property
    def has_fallen_back(self) -> bool:
        return self._fallback.form is not None

    def wants(self, args: tuple[Any, ...]) -> bool:
        if self._fallback.form is not None:
            return True
        return bool(SESSIONS) and self._schedule.is_due(SESSIONS[-1], args)

    def _with_sizes_of(self, args: tuple[Any, ...]) -> Code:
        """Returns the compiled code as a function of the inputs that the graph's copy takes."""
        positions = self.info.captured.positions
        sizes = {n: args[n] for n in set(range(len(args))).difference(positions)}

        def call(*inputs: Any) -> Any:
            given = sizes | dict(zip(positions, inputs, strict=False))
            return self._compiled(*(given[n] for n in sorted(given)))

        return call

    def call(self, args: tuple[Any, ...]) -> Any:
        if any(map(is_fake, args)):  # DDP's optimizer tries each part
            return self._compiled(*args)
        fallback, region = self._fallback, Region.current()
        inputs = self.info.captured.inputs_for(args)
        is_open = SESSIONS and not is_checking() and not (region and region.is_recompute)
        session = SESSIONS[-1] if is_open else None
        if session and (repair := fallback.try_to_repair(session, inputs)):
            self._schedule = Schedule(self.info, repair)
        form = fallback.form_in(region)
        if session and form is None:
            return self._checked(session, self.history, self._with_sizes_of(args), args, region)
        if session and form and fallback.repair and self._schedule.is_due(session, args):
            return self._checked(session, fallback.repair, form, args, region)
        return form(*inputs) if form else self._compiled(*args)

    def _refuse_unusual_calls(self) -> None:
        if self.info.obstacle:
            raise Unchecked(self.info.obstacle)
        if torch._C._are_functorch_transforms_active():
            raise Unchecked("it is called under a function transform")
        if gpu.is_capturing():
            raise Unchecked("it is called while a CUDA graph is captured")
        if self.info.has_cuda_graphs and self.info.needs_tape:
            raise Unchecked("a CUDA graph hides the results of the ops that may not run twice")

    def _checked(
        self,
        session: Session,
        history: History,
        code: Code,
        args: tuple[Any, ...],
        region: Region | None,
    ) -> Any:
        check, inputs, start = None, self.info.captured.inputs_for(args), time.monotonic()
        with session.guarding(history.subject):
            spend = self._schedule.begin(session, args)
            self._refuse_unusual_calls()
            with aside():
                reference = Reference(self.info, inputs, code)
            check = CallCheck(session, history, self._fallback, reference, spend)
            spend(time.monotonic() - start)
        if check is None:
            return code(*inputs)
        check.keeps_eagers = self.on_checked is not None
        with unprofiled():
            result = check.made(code, inputs, region)
        if check.awaits_backward:
            self._schedule.await_backward(check)
        if self.on_checked:
            self.on_checked(check, inputs, result)
        return result
