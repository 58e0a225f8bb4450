"""Finds a user's Triton kernel that ignores strides, and so is as wrong in eager as compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..core.calls import Call
from ..core.layouts import derive
from ..core.program import Program, compare_runs
from ..core.report import YOUR_KERNEL, Fault
from ..core.trees import map_tensors
from .interpreter import interpreting

_FIX = "pass its strides to the kernel and index by them, or call .contiguous() on it first"


def layout_blind_kernel(fn: Callable[..., Any], call: Call) -> Fault | None:
    """A fault if eager's results depend on this layout, and a Triton kernel was handed it."""
    with interpreting() as launches:
        dense = Program(fn, map_tensors(lambda t: derive(t, "contiguous"), call))
        relaid = Program(fn, call)
        try:
            want = dense.eager()
            launches.clear()
            got = relaid.eager()
        except IndexError as error:
            suspect, kind, message = launches.suspect(), "crash", str(error)
        except Exception:  # the trial of this layout has noted it
            return None
        else:
            suspect = launches.suspect()
            differences, _ = compare_runs(dense, want, got, {"strides", "aliasing"})
            if not differences:
                return None
            kind, message = (
                differences[0].kind,
                f"against the contiguous run, {differences[0].message}",
            )
    if suspect is None:
        return None
    launch, argument, line = suspect
    where = line or launch.definition
    return Fault(
        kind,
        message,
        launch.name,
        argument,
        where,
        launch.layouts[argument],
        owner=YOUR_KERNEL,
        fix=_FIX,
    )
