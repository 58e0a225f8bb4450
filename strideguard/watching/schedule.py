"""Picks the calls of a graph that are checked: the first, the novel, and a sample of the rest."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..replay.graph_info import GraphInfo
from ..report.reasons import Note, Reason
from ..tensors import limits
from .history import History
from .novelty import Novelty
from .session import SESSIONS, Session

_SPARE_CALLS = 16  # in place of those that overflow: `GradScaler` halves its scale from 2**16
_MOST_BEFORE_BACKWARD = 256  # calls, as of a block that is compiled once for every layer
# Odd, so that a graph which several layers share is met in one after another.
_FIRST_GAP, _USUAL_GAP = 15, 1023  # calls between two samples


def _stays(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


class Schedule:
    def __init__(self, info: GraphInfo, history: History) -> None:
        self._info, self._history = info, history
        self._checked, self._novelty = 0, Novelty([], [])
        self._gap = self._countdown = _FIRST_GAP
        self._seconds = 0.0  # that the last check has taken
        self._is_a_sample = False
        self._first_backward: Callable[[], Any] | None = None  # what waits for it, while that lives

    def _note(self, text: str) -> None:
        SESSIONS[-1].note(Note(Reason.LIMIT, self._history.subject, text))

    def is_due(self, session: Session, args: tuple[Any, ...]) -> bool:
        options, history = session.options, self._history
        if not (options.compiled and options.compiled_calls):
            return False
        first = options.compiled_calls + min(history.overflows, _SPARE_CALLS)
        if self._novelty.is_new(args, self._note) or self._checked < first:
            return True
        if history.is_wrong and not session.only_warns:
            return True
        if self._first_backward and self._is_before_backward(session):
            return True
        self._countdown -= 1
        return self._countdown <= 0 and self._samples(session)

    def _is_before_backward(self, session: Session) -> bool:
        """Whether gradients that turn out wrong could then no longer be corrected for this call."""
        assert self._first_backward
        is_open = self._first_backward() and not self._history.had_backward
        if not (session.falls_back and is_open):
            self._first_backward = None
        elif self._checked >= _MOST_BEFORE_BACKWARD:
            self._first_backward = None
            self._note(f"calls beyond the first {_MOST_BEFORE_BACKWARD} before a backward")
        return bool(self._first_backward)

    def _samples(self, session: Session) -> bool:
        """Backs off as far as the usual gap, and further while a check would overrun the budget."""
        self._is_a_sample = session.options.sampled and session.can_afford(self._seconds)
        if self._gap < _USUAL_GAP or not self._is_a_sample:
            self._gap = 2 * self._gap + 1
        self._countdown = self._gap
        return self._is_a_sample

    def begin(self, session: Session, args: tuple[Any, ...]) -> Callable[[float], None]:
        """Counts a checked call. Returns what is to be told of the seconds that its check takes."""
        self._checked += 1
        if self._checked == 1:
            self._look_at(args)
        is_a_sample, self._is_a_sample, self._seconds = self._is_a_sample, False, 0

        def spend(seconds: float) -> None:
            self._seconds += seconds
            session.sampling_seconds += seconds if is_a_sample else 0

        return spend

    def await_backward(self, waiter: object) -> None:
        if not (self._history.had_backward or (self._first_backward and self._first_backward())):
            is_early = self._checked <= SESSIONS[-1].options.compiled_calls
            self._first_backward = weakref.ref(waiter) if is_early else None

    def _look_at(self, args: tuple[Any, ...]) -> None:
        """Learns from the first call which inputs can be new to the graph later."""
        pairs = zip(self._info.captured.positions, self._info.fakes, strict=False)
        given = [(n, fake) for n, fake in pairs if isinstance(args[n], Tensor)]
        plain = [n for n, _ in given if not limits.unusual("", args[n])]
        dynamic = [
            n
            for n, fake in given
            if not limits.unusual_part("", args[n])
            and getattr(fake, "_has_symbolic_sizes_strides", False)
        ]
        self._novelty = Novelty([n for n in plain if not _stays(args[n])], dynamic)
        self._novelty.is_new(args, self._note)
