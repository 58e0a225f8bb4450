"""Ops that may not run a second time, such as collectives.

A tape records them while compiled code runs. Each later run is then given their results, and what
eager would have passed to them is compared with what compiled code did pass.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from ..base.operators import is_custom, named_arguments, written_arguments
from ..process import ranks
from ..process.errors import Unchecked
from ..tensors.calls import Call, overload_of
from ..tensors.copies import Copier
from ..tensors.limits import unusual
from ..tensors.storage import storage_id
from ..tensors.trees import map_tensors, named_tensors, tensors
from ..tensors.uninitialized import Uninitialized
from ..tensors.variation import PLAIN, Variation
from .collectives import WAIT, is_collective, stand_in

_AGAIN = 8  # times nearer than any other, a call that has been played is taken for a repeat
_SAMPLE = 256  # elements, by which a call is told from the others of its op


def is_effectful(op: Any) -> bool:
    if isinstance(op, torch._ops.OpOverloadPacket):
        return any(is_effectful(getattr(op, name)) for name in op.overloads())
    if isinstance(op, OpOverload) and not is_custom(op):
        return is_collective(op) or op is torch.ops.aten._print.default
    if isinstance(op, torch._ops.OperatorBase):
        from torch._higher_order_ops.effects import has_effects

        return bool(has_effects(op))
    return "distributed" in (getattr(op, "__module__", None) or "")


def is_taped(op: Any) -> bool:
    """Whether its calls are recorded. Among ranks, any custom op may hold a collective."""
    return is_effectful(op) or (is_custom(op) and ranks.has_peers())


class _Thread(threading.local):
    tape: Tape | Player | None = None
    task = -1  # the backward pass that a real call's Tape is for; an error may have cut that short


_thread = _Thread()
_recording: set[int] = set()


def current() -> Tape | Player | None:
    is_ours = getattr(_thread.tape, "is_aside", False)
    return _thread.tape if is_ours or _thread.task == torch._C._current_graph_task_id() else None


def is_recording() -> bool:
    """Whether a tape is in force on any thread."""
    return bool(_recording)


def switch(tape: Tape | Player | None) -> None:
    _thread.tape, _thread.task = tape, torch._C._current_graph_task_id()
    (_recording.add if tape else _recording.discard)(threading.get_ident())


@contextmanager
def switched(tape: Tape | Player | None) -> Iterator[None]:
    before = current()
    switch(tape)
    try:
        yield
    finally:
        switch(before)


def _copy(tensor: Tensor) -> Tensor:
    if problem := unusual("an argument or a result", tensor):
        raise Unchecked(problem)
    with _disable_current_modes():
        return Copier()(tensor.detach())


def _sample(tensor: Tensor) -> Tensor:
    """Returns a view of some elements from all over it: its beginning may be padding."""
    width = round(_SAMPLE ** (1 / max(tensor.dim(), 1)))
    return tensor[tuple(slice(None, None, size // width or 1) for size in tensor.shape)]


def _tensors_of(named: dict[str, Any]) -> dict[str, Tensor]:
    return {name: t for key, value in named.items() for name, t in named_tensors(value, key)}


class Pair(NamedTuple):
    """A tensor argument of a call, and the one that the tape has."""

    name: str
    given: Tensor
    recorded: Tensor


@dataclass(eq=False)
class Entry:
    title: str
    op: OpOverload
    named: dict[str, Any]  # its arguments as they were before
    updated: dict[str, Any] = field(default_factory=dict)
    result: Any = None
    unfinished: set[int] = field(default_factory=set)  # results that have not been waited for
    is_run_by_eager: bool = False  # then a perturbed run of compiled code has to run it too

    def fits(self, op: OpOverload, named: dict[str, Any]) -> bool:
        def shown(value: Any) -> Any:
            shapes = [tensor.shape for tensor in tensors(value)]
            return shapes or (value if isinstance(value, (str, int, float)) else None)

        both = named.keys() & self.named.keys()
        same = all(shown(named[key]) == shown(self.named[key]) for key in both)
        # Inductor calls `all_reduce_` for `all_reduce`.
        is_kin = self.op._schema.name.rstrip("_") == op._schema.name.rstrip("_")
        return same and is_kin and not self.unfinished

    def pairs(self, named: dict[str, Any]) -> Iterator[Pair]:
        recorded = _tensors_of(self.named)
        for name, tensor in _tensors_of(named).items():
            if name in recorded:
                yield Pair(f"the {name} of {self.title}", tensor, recorded[name])

    def distance(self, named: dict[str, Any], uninitialized: Uninitialized) -> float:
        total = 0.0
        for _, *whole in self.pairs(named):
            given, recorded = map(_sample, whole)
            a, b = (
                t.to(torch.complex128)
                for t in (uninitialized.taken_from(recorded, given), recorded)
            )
            total += float((a - b).abs().nan_to_num().sum())
        return total


class _Awaited(NamedTuple):
    entry: Entry
    result: int


class Tape:
    def __init__(self, dry: bool = False, is_aside: bool = False) -> None:
        """A `dry` one has local stand-ins for collectives, and refuses other effects.

        One that `is_aside` is for a run of the check's own, and holds in that run's backward too.
        """
        self.is_aside = is_aside
        self.follows: Tape | None = None  # whose results, in their order, are the stand-ins
        self.entries: list[Entry] = []
        self._dry = dry
        self.broken: Exception | None = None
        self._awaited: dict[int, _Awaited] = {}  # by storage

    @contextmanager
    def _safely(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.broken = error.with_traceback(None)

    def call(self, op: Any, call: Call, make: Callable[[], Any]) -> Any:
        if any(map(is_fake, tensors(call))):  # backward is compiled when it first runs
            with switched(None):
                return make()
        entry = None
        with self._safely():
            op = overload_of(op, call)
            if is_taped(op) and op._schema.name != WAIT:
                named = named_arguments(op, *call)
                title = f"{op._schema.name.rstrip('_')} (call {len(self.entries) + 1})"
                entry = Entry(title, op, map_tensors(_copy, named))
        with switched(None if entry else self):  # what it calls in turn is part of it
            is_held_back = self._dry and is_effectful(op)
            result = self._stand_in(op, call) if is_held_back else make()
        with self._safely():
            if entry:
                self._finish(entry, op, named, result)
            elif op._schema.name == WAIT and (key := storage_id(result)) in self._awaited:
                waiting, n = self._awaited.pop(key)
                tensors(waiting.result)[n].copy_(result.detach())
                waiting.unfinished.remove(n)
        return result

    @property
    def effects(self) -> list[Entry]:
        return [entry for entry in self.entries if is_effectful(entry.op)]

    def _stand_in(self, op: OpOverload, call: Call) -> Any:
        result = stand_in(op, *call)
        if self.follows and op._schema.name != WAIT:
            for entry in self.follows.effects[len(self.effects) :][:1]:
                if entry.fits(op, named_arguments(op, *call)):
                    torch._foreach_copy_(tensors(result), tensors(entry.result))
        return result

    def _finish(self, entry: Entry, op: OpOverload, named: dict[str, Any], result: Any) -> None:
        if is_custom(op):
            entry.result = map_tensors(_copy, result)
            entry.updated = map_tensors(_copy, {k: named.get(k) for k in written_arguments(op)})
        else:  # a collective, whose results are there once they have been waited for
            entry.result = map_tensors(lambda t: torch.empty_like(t.detach()), result)
            for n, tensor in enumerate(tensors(result)):
                entry.unfinished.add(n)
                self._awaited[storage_id(tensor)] = _Awaited(entry, n)
        self.entries.append(entry)

    def arguments(self) -> dict[str, Tensor]:
        """Returns what compiled code passed."""
        return {n: t.contiguous() for e in self.entries for n, t, _ in e.pairs(e.named)}


class Player:
    """Stands in for the taped ops of one run. Their results are varied as its inputs are."""

    is_aside = True

    def __init__(self, tape: Tape, vary: Variation, uninitialized: Uninitialized | None) -> None:
        """Prepares one run.

        Only an eager run has `uninitialized`. Compiled code keeps the tape's order.
        """
        if tape.broken:
            raise tape.broken
        self.arguments: dict[str, Tensor] = {}  # what the run would have passed
        self._entries, self._vary, self._uninitialized = tape.entries, vary, uninitialized
        self._played: set[Entry] = set()
        self.is_live = False  # from then on, every op runs
        self._let_run: OpOverload | None = None

    def call(self, op: Any, call: Call, make: Callable[[], Any]) -> Any:
        """Makes the call, unless it may not be repeated.

        No dispatch mode can stand in for what a custom op or a higher-order op calls.
        """
        is_inner = not (
            torch._C._len_torch_dispatch_stack() or (op is self._let_run and not is_effectful(op))
        )
        if is_inner and not self.is_live and is_taped(overload_of(op, call)):
            raise Unchecked(f"{op} may not run twice, and is called inside another op")
        return make()

    def _entry_for(self, op: OpOverload, named: dict[str, Any]) -> Entry | None:
        def rank(entry: Entry) -> tuple[float, bool]:
            distance = entry.distance(named, self._uninitialized) if self._uninitialized else 0
            return (distance * _AGAIN, True) if entry in self._played else (distance, False)

        return min((each for each in self._entries if each.fits(op, named)), key=rank, default=None)

    def play(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        """Returns the result, or NotImplemented for an op that is to run."""
        if self.is_live:
            return NotImplemented
        if op._schema.name == WAIT or op is torch.ops.aten._print.default:
            return args[0] if op._schema.returns else None
        if not is_taped(op):
            return NotImplemented
        named, self._let_run = named_arguments(op, args, kwargs), op
        entry = self._entry_for(op, named)
        if entry is None and is_effectful(op):
            raise Unchecked(f"{op} may not run twice, and its result could not be recorded")
        if entry is None:
            return NotImplemented
        pairs = list(entry.pairs(named))
        if not is_effectful(op) and any(a.stride() != b.stride() for _, a, b in pairs):
            entry.is_run_by_eager |= self._vary == PLAIN
            return NotImplemented  # it is for the op to show whether that matters
        self._played.add(entry)
        if entry.is_run_by_eager and self._vary.perturb:
            return NotImplemented
        for name, given, recorded in pairs:
            tensor = (
                self._uninitialized.taken_from(recorded, given) if self._uninitialized else given
            )
            self.arguments[name] = tensor.clone(memory_format=torch.contiguous_format)
        updated, result = map_tensors(Copier(self._vary), (entry.updated, entry.result))
        if not is_custom(op):  # compiled code may have called the collective's other form
            updated = dict.fromkeys(written_arguments(op), result)
        for key, value in updated.items():
            for target, new in zip(tensors(named.get(key)), tensors(value), strict=True):
                target.copy_(new)
        return result
