"""Compares the strides of two runs' results, and the memory that they share. These are exact."""

from __future__ import annotations

from collections.abc import Iterator

from ..report.report import Fault
from ..tensors.layout import Layout
from .runs import Run


def layout_faults(want: Run, got: Run) -> Iterator[Fault]:
    results = got.outputs
    for name, expected in want.outputs.items():
        if name not in results:
            continue
        eager, compiled = Layout.of(expected), Layout.of(results[name])
        if eager.size == compiled.size and not eager.agrees_with(compiled):
            message = f"{name} has other strides than in eager"
            yield Fault("strides", message, argument=name, eager=eager, compiled=compiled)
        before, after = (run.shares_with.get(name, "nothing") for run in (want, got))
        if before != after:
            message = f"{name} shares memory with {after}, in eager with {before}"
            yield Fault("aliasing", message, argument=name)
        elif want.same_as.get(name) != want.same_as.get(first := got.same_as.get(name, name)):
            # `t_` or `resize_` would change both
            message = f"{name} is the very tensor {first}, and in eager a view of it"
            yield Fault("aliasing", message, argument=name)
