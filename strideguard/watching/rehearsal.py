"""Checks compiled code on copies before the program's call, where that call could not be undone."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from ..intercept import op_interceptors
from ..replay.graph import GraphRunner, Reference, Seeds
from .history import History
from .judging import Judge, Judgement
from .session import Session


class Rehearsal(NamedTuple):
    judgement: Judgement
    reference: Reference  # with the tape of its stand-ins for collectives


def rehearsed(
    session: Session,
    history: History,
    reference: Reference,
    seeds: Seeds | None = None,
    wanted: Collection[str] = (),
) -> Rehearsal:
    """Judges forward or, with `seeds`, backward. Neither side reaches another rank."""
    op_interceptors.recall()
    own = reference.for_a_rehearsal()
    got = own.rehearse(seeds, wanted)
    judge = Judge(session, history, own.is_random)
    return Rehearsal(judge(got, GraphRunner(own, seeds, wanted)), own)
