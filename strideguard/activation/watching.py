"""STRIDEGUARD_WATCH, which starts a watch as soon as torch has been imported."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from . import job
from .importhook import Watcher
from .selection import OFF, ON

VARIABLE = "STRIDEGUARD_WATCH"
ON_FAULT = FALLBACK, WARN, RAISE = "fallback", "warn", "raise"


def asked_for() -> str | None:
    """What is to be done on a fault. A mistyped value still asks for a watch."""
    word = os.environ.get(VARIABLE, "").strip().lower()
    return None if word in ("", *OFF) else word if word in ON_FAULT else FALLBACK


def from_variable(start: Callable[[str], object]) -> None:
    if (on_fault := asked_for()) is None:
        return
    job.join_or_begin()
    value = os.environ[VARIABLE]
    if value.strip().lower() not in (on_fault, *ON) and job.is_first():
        valid = ", ".join((*ON_FAULT, "off"))
        message = f"{VARIABLE} is {value!r}, and is taken as {on_fault}. Valid values: {valid}"
        print(f"strideguard: {message}", file=sys.stderr)

    def is_awaited(name: str) -> bool:
        """If it is one of our modules that imports torch, that has to finish too."""
        return name == "torch" or name.startswith("strideguard.")

    def when_ready() -> None:
        awaited = filter(is_awaited, ["torch", *sys.modules])
        if watcher in sys.meta_path and all(map(watcher.imported, awaited)):
            watcher.watch(False)
            start(on_fault)

    watcher = Watcher(is_awaited, when_ready)
    watcher.watch(True)
    when_ready()
