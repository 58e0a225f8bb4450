"""Finds the patch that cures a fault, by trying it."""

from __future__ import annotations

import dataclasses

from ..activation import selection
from ..base.edit import Function
from ..patches import FAMILIES, PATCHES
from ..process.errors import Unchecked
from ..replay.setting import Setting
from ..report.report import Fault
from ..tensors.calls import Call
from .trial import Outcome, trial

_FOR_FAKES = "ops.wrong_fake"
_IMPORT_IT = "import strideguard, or set STRIDEGUARD=1"
_REPORT_IT = "no patch cures it: report it to PyTorch, with the script from Report.write_repro"


def _passes(fn: Function, calls: list[Call], setting: Setting, kind: str, name: str) -> bool | None:
    """Whether it is right with the named patches too. None if that could not be checked."""
    mended = dataclasses.replace(setting, patches=setting.patches | selection.from_names([name]))
    try:
        return _is_sound(trial(fn, calls, mended), kind)
    except Unchecked:
        return None


def _is_sound(outcome: Outcome, kind: str) -> bool | None:
    if outcome.shows(kind) or outcome.shows("values"):
        return False
    return None if outcome.is_inconclusive else True


def _smallest_cure(fn: Function, calls: list[Call], setting: Setting, kind: str) -> str:
    def cures(name: str) -> bool:
        is_new = not selection.from_names([name]) <= setting.patches
        return is_new and bool(_passes(fn, calls, setting, kind, name))

    family = next(filter(cures, FAMILIES), None)
    if family is None:
        return "the whole set"
    members = selection.with_needs(selection.from_names([family])) & PATCHES.keys()
    smallest_first = sorted(members, key=lambda name: (len(selection.with_needs([name])), name))
    return next(filter(cures, smallest_first), family)


def add_cure(fault: Fault, fn: Function, calls: list[Call], setting: Setting) -> None:
    """Fills in the patch and the fix, for a fault that shows under this setting."""
    if setting.patches >= selection.DEFAULT:
        cured: bool | None = False
    else:
        cured = _passes(fn, calls, setting, fault.kind, "all") if setting.alone else None
    if cured:
        fault.cured_by = _smallest_cure(fn, calls, setting, fault.kind)
    untried = f"the patches could not be tried on it; to try them, {_IMPORT_IT}"
    fault.fix = fault.fix or {True: _IMPORT_IT, False: _REPORT_IT, None: untried}[cured]


def cure_of_fakes(
    fn: Function, calls: list[Call], setting: Setting, outcome: Outcome
) -> str | None:
    """Returns the patch for the wrong fakes of this outcome, which is itself the trial if the patch
    was on.
    """
    if _FOR_FAKES in setting.patches:
        cured = _is_sound(outcome, "values")
    else:
        cured = _passes(fn, calls, setting, "values", _FOR_FAKES)
    return _FOR_FAKES if cured else None
