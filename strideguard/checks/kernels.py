"""Finds a user's Triton kernel that ignores strides, and so is as wrong in eager as compiled."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from ..compare.compare import compare
from ..process.errors import log_discarded
from ..replay.function import FunctionRunner, Program
from ..report.report import YOUR_KERNEL, Fault
from ..tensors.calls import Call
from ..tensors.derived import derive
from ..tensors.trees import map_tensors
from ..triton.interpreter import interpreting
from ..triton.launches import recorded

_FIX = "pass its strides to the kernel and index by them, or call .contiguous() on it first"


def layout_blind_kernel(fn: Callable[..., Any], call: Call) -> Fault | None:
    """Returns a fault if a kernel leaves its tensor, or makes eager's results depend on the
    layout.
    """
    with interpreting(), recorded() as launches:
        dense = Program(fn, map_tensors(lambda t: derive(t, "contiguous"), call))
        relaid = Program(fn, call)
        try:
            want = dense.eager()
            launches.clear()
            got = relaid.eager()
        except Exception as error:  # the trial of this layout has noted it
            log_discarded(error, "an interpreted run in eager")
            return None
        if beyond := launches.beyond():
            return beyond[0]
        if not (suspect := launches.suspect()):
            return None
        differences = compare(FunctionRunner(dense), want, got, {"strides", "aliasing"}).faults
    if not differences:
        return None
    launch, argument, line = suspect
    message = f"against the contiguous run, {differences[0].message}"
    layout = launch.layouts[argument]
    return dataclasses.replace(
        differences[0],
        message=message,
        op=launch.name,
        argument=argument,
        source=line,
        eager=layout,
        owner=YOUR_KERNEL,
        fix=_FIX,
    )
