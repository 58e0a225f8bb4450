"""Whether a fault can be corrected. What cannot be is raised, never passed on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from ..intercept import op_interceptors
from ..intercept.graphs import Code
from ..process import ranks
from ..process.errors import Unchecked
from ..replay.collectives import without_repeats
from ..replay.graph import ANY_SEEDS, Reference
from ..replay.graph_info import GraphInfo
from ..replay.order import is_same_order
from ..report.reasons import Note, Reason, why
from ..report.report import Fault, LayoutError, Report


def give_up(report: Report, error: Exception) -> NoReturn:
    gap = Note(Reason.of(error), "eager's result, which the program cannot be given", why(error))
    raise LayoutError(Report(report.subject, report.faults, report.checked, [gap])) from None


def need_nothing_sent(reference: Reference, faults: Sequence[Fault]) -> None:
    """Raises Unchecked if the real call has passed a wrong value to an op that cannot run again."""
    sent = reference.tape.arguments() if reference.tape else {}
    if wrong := next((fault.argument for fault in faults if fault.argument in sent), None):
        raise Unchecked(f"{wrong} was wrong, and that op cannot run again")


def in_the_ranks_order(
    form: Code, info: GraphInfo, reference: Reference, is_in_a_region: bool
) -> Code:
    """Returns a form in eager that makes the other ranks' collectives, or raises Unchecked."""
    if not ranks.has_peers():
        return form
    if is_in_a_region:
        raise Unchecked("`checkpoint` would repeat other collectives than on the other ranks")
    wanted = reference.trained
    seeds, compiled = ANY_SEEDS if wanted else None, reference
    op_interceptors.recall()
    if wanted and info.can_be_rehearsed:
        compiled = reference.for_a_rehearsal()
        compiled.rehearse(seeds, wanted)
    for each in (form, without_repeats(form)) if info.can_be_rehearsed or not wanted else ():
        eager = reference.with_code(each).for_a_rehearsal()
        assert eager.tape and compiled.tape
        eager.tape.follows = compiled.tape
        eager.rehearse(seeds, wanted, in_eager=True)
        if is_same_order(eager.tape, compiled.tape):
            return each
    raise Unchecked("in eager its collectives may not come in the other ranks' order")


def with_the_ranks_numbers(info: GraphInfo, reference: Reference) -> Code:
    """Returns the graph in eager. Among ranks, it draws the numbers that compiled code does.

    They may rely on equal masks. Raises Unchecked if that is in doubt and they share its work.
    """
    if not (ranks.has_peers() and reference.is_random) or info.draws_as_eager:
        return info.in_eager

    def states_after(code: Code) -> list[Tensor]:
        own = reference.with_code(code).for_a_rehearsal()
        own.rehearse(in_eager=code is not reference.compiled)
        return own.states_after

    op_interceptors.recall()
    forms: list[Code] = [reference.with_compiled_draws(), info.in_eager]
    if info.can_be_rehearsed:
        compiled = states_after(reference.compiled)
        for form in forms:
            if all(map(torch.equal, states_after(form), compiled)):
                return form
    if info.has_effects:
        raise Unchecked("in eager it may not draw the other ranks' random numbers")
    return forms[0]
