"""The guard on how a graph's inputs share memory. It runs at every call.

It asks three questions, each only if the one before leaves it open: does every written input have
a storage that no other has; are these the places of an earlier call; which inputs overlap?
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...base.borrowed import any_is_borrowed, joined
from ...base.edit import Function
from ...base.layouts import stored, window_of
from ...base.overlap import meeting

storage_of = torch._C._storage_address  # type: ignore[attr-defined]
_storage = Tensor.untyped_storage
_users_of = torch._C._storage_Use_Count
_REMEMBERED = 8
_FEW = 8


def storages_of(values: Iterable[Any]) -> set[int]:
    """Of those that are tensors and have one."""
    return set(map(storage_of, stored(values)))


def groups_in(tensors: Sequence[Tensor]) -> list[list[int]]:
    """The positions of the tensors in each memory that has several."""
    found, storages = collections.defaultdict(list), [*map(_storage, tensors)]
    firsts = {storage: group[0] for group in joined(set(storages)) for storage in group}
    for n, storage in enumerate(storages):
        found[firsts.get(storage, storage)].append(n)
    return [group for group in found.values() if len(group) > 1]


def overlapping(tensors: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
    """Of one group, the positions of each pair that has a byte in common."""
    windows = list(map(window_of, tensors))
    if len(set(map(storage_of, tensors))) > 1:
        starts = (tensor.untyped_storage().data_ptr() for tensor in tensors)
        pairs = zip(windows, starts, strict=True)
        windows = [each._replace(offset=each.offset + start) for each, start in pairs]
    return meeting(windows)


def _addresses(tensors: Sequence[Tensor], storages: Sequence[int], written: int) -> list[int]:
    """Of those whose storage does not tell where they are. `storages` are theirs."""
    one_of_each = dict(zip(storages, tensors, strict=True)).values()
    if joined([*map(_storage, one_of_each)]):
        return [*map(Tensor.data_ptr, tensors)]
    is_unsure = any_is_borrowed(map(_storage, tensors[:written]))  # state may lie there
    return [*map(Tensor.data_ptr, tensors[:written])] if is_unsure else []


def _are_alone(written: Sequence[Tensor], passed: Sequence[Tensor]) -> bool:
    storages = [*map(_storage, written)]
    for storage in storages:  # this Python object counts as a user
        if _users_of(storage._cdata) != 2 or not storage.resizable():
            return False
    others = [*map(_storage, passed)]
    return not (any_is_borrowed(others) and joined({*storages, *others}))


def base_layout(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """That of what AOTAutograd passes in place of inputs that it has merged."""
    base = next((t._base for t in tensors if t._base is not None), None)
    if base is None:
        return (tensors[0].untyped_storage().nbytes(),)
    return base.dtype, base.storage_offset(), *base.shape, *base.stride()


def _relative(storages: Sequence[int]) -> list[int]:
    """For each, the last position that has the same storage."""
    last = dict(zip(storages, itertools.count()))
    return list(map(last.__getitem__, storages))


@dataclass
class History:
    """What has become of one function's graphs."""

    refused: bool = False  # this guard alone has turned the present call away
    extra: int = 0  # the graphs that were compiled for that reason
    merged: bool = False
    in_parts: bool = False


@dataclass
class Merged:
    members: list[int]
    base: tuple[Any, ...]  # a number that is symbolic in the graph is None
    offsets: list[int | None]

    def holds(self, tensors: Sequence[Tensor]) -> bool:
        members = [tensors[n] for n in self.members]
        found = *base_layout(members), *map(Tensor.storage_offset, members)
        wanted = *self.base, *self.offsets
        return (
            len(set(map(storage_of, members))) == 1
            and len(found) == len(wanted)
            and all(want is None or want == have for want, have in zip(wanted, found, strict=True))
        )


@dataclass
class Sharing:
    """Inputs are named by their positions: first the written ones, last the model's state."""

    history: History
    written: int  # how many
    moving: int  # how many are written, or passed anew at each call
    symbolic: list[int]  # those whose sizes and strides Dynamo's own guards leave open
    reaching: set[int]  # those through which as_strided may see all of their storage
    merged: list[Merged] = field(default_factory=list)
    in_order: set[int] = field(default_factory=set)  # these may overlap each other anyhow
    only_for_overlap: bool = False  # other calls are better served by a graph in one piece
    _places: list[tuple[Any, bool]] = field(default_factory=list)
    _patterns: list[tuple[Any, bool]] = field(default_factory=list)

    def guard(self, names: list[str], picker: Function) -> Callable[[Any], bool]:
        """`picker` makes a function of a frame's locals from an expression in these names."""
        may_be_alone = not (self.merged or self.only_for_overlap)
        kinds = names[: self.written], names[self.written : self.moving], names[self.moving :]
        written, passed, state = (picker(f"[{', '.join(kind)}]") for kind in kinds)

        def holds(scope: Any) -> bool:
            own, others = written(scope), passed(scope)
            answer = (may_be_alone and _are_alone(own, others)) or self._at_these_places(
                [*own, *others], lambda: state(scope)
            )
            self.history.refused = not answer
            return answer

        if not may_be_alone or len(names) > _FEW:
            return holds
        # A graph of few inputs may be one short kernel, beside which each Python call shows.
        storages = ", ".join(f"{name}.untyped_storage()" for name in names)
        apart = f"len(found := {{{storages}}}) == {len(names)} and not ___joined(found)"
        known = {"___holds": holds, "___history": self.history, "___joined": joined}
        return picker(f"{apart} and not ___history.refused or ___holds(L)", **known)

    def _at_these_places(self, tensors: list[Tensor], state: Callable[[], Any]) -> bool:
        """State that has come to lie in a written storage shows in the count of its users."""
        storages = list(map(storage_of, tensors))
        written = set(storages[: self.written])
        places = (
            storages[: self.written],
            [each in written and each for each in storages[self.written :]],
            list(map(_users_of, written)),
            _addresses(tensors, storages, self.written),
            list(map(Tensor.storage_offset, tensors)),
            [(tensors[n].shape, tensors[n].stride()) for n in self.symbolic if n < self.moving],
            [base_layout([tensors[n] for n in each.members]) for each in self.merged],
        )
        return _recalled(self._places, places, lambda: self._in_this_pattern([*tensors, *state()]))

    def _in_this_pattern(self, tensors: list[Tensor]) -> bool:
        if not all(each.holds(tensors) for each in self.merged):
            return False
        storages = list(map(storage_of, tensors))
        pattern = (
            _relative(storages),
            _addresses(tensors, storages, written=0),
            list(map(Tensor.storage_offset, tensors)),
            [(tensors[n].shape, tensors[n].stride()) for n in self.symbolic],
        )
        return _recalled(self._patterns, pattern, lambda: self._allows(tensors))

    def _allows(self, tensors: list[Tensor]) -> bool:
        clashes = [group for group in groups_in(tensors) if self.clash(tensors, group)]
        merged = [set(each.members) for each in self.merged]
        allowed = all(self.in_order.issuperset(group) or set(group) in merged for group in clashes)
        return allowed and (bool(clashes) or not self.only_for_overlap)

    def clash(self, tensors: Sequence[Tensor], group: list[int]) -> bool:
        """Whether a write to one of these, which lie in one memory, can show in another."""
        if group[0] >= self.written:
            return False
        pairs = overlapping([tensors[n] for n in group])
        return not self.reaching.isdisjoint(group) or any(
            group[min(pair)] < self.written for pair in pairs
        )


def _recalled(known: list[tuple[Any, bool]], question: Any, ask: Callable[[], bool]) -> bool:
    for earlier, answer in known:
        if earlier == question:
            return answer
    answer = ask()
    known[:] = [(question, answer), *known[: _REMEMBERED - 1]]
    return answer
