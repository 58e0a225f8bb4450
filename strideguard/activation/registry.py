"""Keeps the patches that are applied in step with those that are wanted."""

from __future__ import annotations

import os
import sys
import warnings
from _thread import RLock
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from .. import base, patches
from ..patches import CHOSEN, OLDEST, PATCHES, SUPPORT, TORCH, torch_version
from . import log, selection
from .importhook import Watcher

if TYPE_CHECKING:
    from ..base.edit import Edit

ACTIVE, WAITING, OFF = "active", "waiting for torch", "off"
UNAVAILABLE, NOT_NEEDED = "unavailable", "not needed"


class Status(NamedTuple):
    name: str
    state: str
    reason: str = ""


_ALL = {**SUPPORT, **PATCHES}
_STAGES = {patch.stage for patch in _ALL.values()}
_PATCHES = f"{patches.__name__}."
_OURS = (_PATCHES, f"{base.__name__}.")
_lock = RLock()
_wanted: frozenset[str] = frozenset()
_edits: dict[str, Edit] = {}
_failures: dict[str, str] = {}
_warned: set[str] = set()
_syncing = False


def activate(*names: str) -> None:
    """Switch on the named families and patches, and what they depend on. No names: "all".

    Patches that are on already stay on. Functions that were compiled before compile again.
    """
    _switch(_wanted | selection.from_names(names or ["all"]))


def deactivate() -> None:
    """Switch every patch off, and give torch its own objects back."""
    _switch(frozenset())


@contextmanager
def disabled() -> Iterator[None]:
    """Run a block on stock torch. This holds for every thread of the process."""
    before = _wanted
    deactivate()
    try:
        yield
    finally:
        _switch(before)


def status() -> list[Status]:
    """A row for each patch: its name, its state, and the reason for a state other than active."""
    with _lock:
        wanted = selection.with_needs(_wanted)
        return [_status(name) if name in wanted else Status(name, OFF) for name in PATCHES]


def activate_from_environment() -> None:
    chosen, complaint = selection.from_variable(os.environ.get("STRIDEGUARD", ""))
    _switch(chosen)
    if complaint:
        _warn(f"STRIDEGUARD has an {complaint}")
    if complaint := log.from_variable(os.environ.get("STRIDEGUARD_LOG", "")):
        _warn(complaint)


def wanted() -> frozenset[str]:
    return _wanted


@contextmanager
def only(names: frozenset[str]) -> Iterator[None]:
    """Run a block with just these patches, and leave compiled functions as they are."""
    before = _wanted
    _switch(names, recompile=False)
    try:
        yield
    finally:
        _switch(before, recompile=False)


def _switch(names: frozenset[str], recompile: bool = True) -> None:
    global _wanted
    with _lock:
        before = set(_edits)
        _wanted = names
        _failures.clear()
        _sync()
        changed = before != set(_edits)
    if recompile and changed and _watcher.imported("torch._dynamo"):
        sys.modules["torch._dynamo"].reset_code_caches()
        if sys.modules["torch._dynamo"].config.caching_precompile:
            import_module(f"{_PATCHES}_infra.precompile").drop_foreign_entries()


def _obstacle(name: str) -> Status | None:
    """Why this torch does not get the patch, whatever else is wanted."""
    if not _watcher.imported(TORCH):
        return None
    version, patch = torch_version(), _ALL[name]
    if version < OLDEST:
        found = sys.modules["torch"].__version__
        return Status(name, UNAVAILABLE, "torch {} is older than {}.{}".format(found, *OLDEST))
    if patch.fixed_in and version >= patch.fixed_in:
        return Status(name, NOT_NEEDED, "fixed in torch {}.{}".format(*patch.fixed_in))
    if not patch.needed_on(version):
        return Status(
            name, NOT_NEEDED, "the fault came with torch {}.{}".format(*patch.broken_from)
        )
    if name in _failures:
        return Status(name, UNAVAILABLE, _failures[name])
    for need in selection.needs(name):
        found = _obstacle(need)
        if found and found.state == UNAVAILABLE:
            return Status(name, UNAVAILABLE, f"depends on {need}: {found.reason}")
    return None


def _status(name: str) -> Status:
    if name in _edits:
        return Status(name, ACTIVE)
    return _obstacle(name) or Status(name, WAITING, f"applied on import of {_ALL[name].stage}")


def _sync() -> None:
    global _syncing
    with _lock:
        if _syncing:  # a patch's own imports have set off the watcher
            return
        _syncing = True
        try:
            wanted = [name for name in _ALL if name in selection.with_needs(_wanted)]
            # If it is one of our modules that imports torch, wait until that has finished too.
            if all(_watcher.imported(name) for name in list(sys.modules) if name.startswith(_OURS)):
                _apply(wanted)
        finally:
            _syncing = False
        rows = [_status(name) for name in wanted]
        CHOSEN.clear()
        CHOSEN.update(row.name for row in rows if row.state in (ACTIVE, WAITING))
        _watcher.watch(any(row.state == WAITING for row in rows))
    _report([row for row in rows if row.state == UNAVAILABLE])


def _is_due(name: str) -> bool:
    return name not in _edits and _watcher.imported(_ALL[name].stage) and not _obstacle(name)


def _apply(wanted: list[str]) -> None:
    # Everything is prepared before anything is applied, so a patch never runs without its needs.
    prepared: dict[str, Edit | None] = {}
    while due := [name for name in wanted if name not in prepared and _is_due(name)]:
        prepared.update({name: _prepare(name) for name in due})  # which may import another stage
    before = set(_edits)
    for name in reversed(list(_edits)):
        if name not in wanted or _obstacle(name):
            _edits.pop(name).undo()
    for name in wanted:
        if (edit := prepared.get(name)) and not _obstacle(name):
            edit.apply()
            _edits[name] = edit
    if before != set(_edits):
        import_module("..base.compat", __package__).clear_fake_cache()


def _prepare(name: str) -> Edit | None:
    from ..base.edit import Edit, SeamError

    edit = Edit(name, list(_ALL).index(name))
    try:
        import_module(_PATCHES + name).install(edit)
    except (SeamError, AttributeError, ImportError) as error:
        _failures[name] = str(error)
        return None
    return edit


def _report(skipped: list[Status]) -> None:
    if skipped and torch_version() < OLDEST:
        _warn(f"{skipped[0].reason}, so no patch is applied and torch behaves as stock")
        return
    for row in skipped:
        if row.name in _failures:
            users = [r.name for r in skipped if row.name in selection.with_needs([r.name])]
            names = ", ".join(name for name in users if name in PATCHES)
            _warn(f"skipped {names}, because this torch differs: {row.reason}")


def _warn(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"strideguard: {message}", RuntimeWarning, stacklevel=2)


_watcher = Watcher(lambda name: name in _STAGES or name.startswith(_OURS), _sync)
