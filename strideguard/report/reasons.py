"""Why something was not checked. Code goes by the reason of a note, and never by its text."""

from __future__ import annotations

import enum
from typing import Any

from ..process.budget import OverBudget
from ..process.errors import Broken, FailsInEager, NoMemory, Unchecked
from ..process.torch_errors import brief, is_out_of_memory


class Reason(enum.Enum):
    BROKEN = enum.auto()  # by an error of ours
    FAILS_IN_EAGER = enum.auto()
    REFUSED = enum.auto()  # the op raises an error for a layout
    NO_MEMORY = enum.auto()
    LIMIT = enum.auto()  # of the number of calls, or of time
    INCONCLUSIVE = enum.auto()  # eager is not sure of the value either
    UNSUPPORTED = enum.auto()  # the check cannot copy, run or compare it

    @classmethod
    def of(cls, error: BaseException) -> Reason:
        """Returns the reason that an error in a check amounts to."""
        kinds = {
            Broken: cls.BROKEN,
            FailsInEager: cls.FAILS_IN_EAGER,
            NoMemory: cls.NO_MEMORY,
            OverBudget: cls.LIMIT,
        }
        if isinstance(error, Unchecked):
            return kinds.get(type(error), cls.UNSUPPORTED)
        return cls.NO_MEMORY if is_out_of_memory(error) else cls.BROKEN


class Note(str):
    """One entry of `not_checked`. To users it is text: its parts, joined by colons."""

    reason: Reason
    parts: tuple[str, ...]

    def __new__(cls, reason: Reason, *parts: object) -> Note:
        note = super().__new__(cls, ": ".join(map(str, parts)))
        note.reason, note.parts = reason, tuple(map(str, parts))
        return note

    def __reduce__(self) -> tuple[Any, ...]:
        return Note, (self.reason, *self.parts)

    def of(self, subject: object) -> Note:
        """Returns the same note, after the name of what it is about."""
        return Note(self.reason, subject, *self.parts)

    def to_list(self) -> list[str]:
        return [self.reason.name, *self.parts]

    @classmethod
    def from_list(cls, items: list[str]) -> Note:
        return cls(Reason[items[0]], *items[1:])


def why(error: BaseException) -> str:
    """Returns the words for an error that has ended a check."""
    if isinstance(error, Unchecked):
        return str(error)
    cause = "memory is short" if is_out_of_memory(error) else "the check itself failed"
    return f"{cause}: {brief(error)}"
