"""Whether a fault can be corrected. What cannot be is raised, never passed on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from ..process import ranks
from ..process.errors import Unchecked
from ..replay.graph import ANY_SEEDS, Reference
from ..replay.graph_info import GraphInfo
from ..report.reasons import Note, Reason, why
from ..report.report import Fault, LayoutError, Report
from .rehearsal import keeps_the_order


def give_up(report: Report, error: Exception) -> NoReturn:
    gap = Note(Reason.of(error), "eager's result, which the program cannot be given", why(error))
    raise LayoutError(Report(report.subject, report.faults, report.checked, [gap])) from None


def need_nothing_sent(reference: Reference, faults: Sequence[Fault]) -> None:
    """Raises Unchecked if the real call has passed a wrong value to an op that cannot run again."""
    sent = reference.tape.arguments() if reference.tape else {}
    if wrong := next((fault.argument for fault in faults if fault.argument in sent), None):
        raise Unchecked(f"{wrong} was wrong, and that op cannot run again")


def need_the_ranks_order(info: GraphInfo, reference: Reference, is_in_a_region: bool) -> None:
    """Raises Unchecked unless eager makes the collectives that the other ranks' code does."""
    if not ranks.has_peers():
        return
    if is_in_a_region:
        raise Unchecked("`checkpoint` would repeat other collectives than on the other ranks")
    if not reference.trained:
        is_kept = reference.is_in_order
    else:
        is_kept = info.can_be_rehearsed and keeps_the_order(reference, ANY_SEEDS, reference.trained)
    if not is_kept:
        raise Unchecked("in eager its collectives may not come in the other ranks' order")
