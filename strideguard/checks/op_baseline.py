"""The contiguous call of an op, which its calls in other layouts are compared with."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch

from ..compare.compare import compare
from ..compare.distance import Gap
from ..compare.runner import Facts
from ..compare.runs import Run
from ..process import gpu, isolate
from ..process.budget import OverBudget
from ..process.errors import FailsInEager
from ..replay.op import BackwardFailed, OpCall, OpRun
from ..replay.op_modes import Listed, OtherNumbers
from ..report.reasons import Note
from ..report.report import Fault
from ..tensors.trees import tensors
from ..tensors.variation import Variation

WIDER = "the run in a wider type"
RERUN = "a further contiguous run"
_SLOWEST = 30  # times the op's own time, for a run in a wider type; and as many tenths of a second
_SAMPLES = 2  # its kernels may be interpreted
_OWN_GENERATOR = 2  # the `reseed` that reaches a generator of the op's too


def are_same(one: Mapping[Any, torch.Tensor], other: Mapping[Any, torch.Tensor]) -> bool:
    pairs = ((one[key], other[key]) for key in one.keys() & other.keys())
    return all((a.shape, a.dtype) == (b.shape, b.dtype) and Gap(a, b).is_near(0) for a, b in pairs)


class Baseline:
    """The op's runner. Its further runs serve all layouts."""

    def __init__(self, call: OpCall, may_widen: bool) -> None:
        self.call, self.want, self._may_widen = call, call.run(dense=True), may_widen
        self._runs: dict[Variation, Run] = {}

    def _uses_tf32(self) -> bool:
        """Whether the layout can decide if a product is rounded to 10 bits."""
        devices = [t.device for t in tensors(self.call.call) if t.dtype == torch.float32]
        if not gpu.has_tf32(devices):
            return False
        if gpu.may_use_tf32(devices, ["matmul"]):  # C++ may call cuBLAS unseen
            return True
        with Listed() as ops:
            launches = self.call.run(dense=True).launches
        dots = [gpu.TRITON_DOT for launch in launches if launch.has_dot]
        return gpu.may_use_tf32(devices, [*ops.names, *dots])

    @functools.cached_property
    def facts(self) -> Facts:
        """What a kernel computes in is hidden, so any type that it is given counts."""
        inputs = tensors(self.call.call)
        given = {tensor.dtype for tensor in inputs}
        dtypes = given | {tensor.dtype for tensor in self.want.values.values()}
        hidden = given | {torch.float16} if self._uses_tf32() else given
        return Facts(inputs, dtypes, hidden, samples=_SAMPLES, reseeds=_OWN_GENERATOR)

    def _run(self, vary: Variation) -> Run:
        if vary.widen and not self._may_widen:
            return Run()
        if vary.widen:
            isolate.stage(WIDER, _SLOWEST * (self.want.seconds + 0.1))
        try:
            with OtherNumbers() if vary.reseed == _OWN_GENERATOR else nullcontext():
                made = self.call.run(True, vary)
        except (FailsInEager, BackwardFailed, OverBudget) as error:
            if not vary.widen and OverBudget in map(type, (error, error.__cause__)):
                raise error.__cause__ or error from None
            return Run()  # not every op has a kernel for a wider type
        finally:
            isolate.stage(RERUN)
        return Run(made.values, made.plain)

    def eager(self, vary: Variation) -> Run:
        if (vary := vary._replace(only=None)) not in self._runs:
            isolate.stage(RERUN)
            self._runs[vary] = self._run(vary)
        return self._runs[vary]

    @functools.cached_property
    def shows_uninitialized(self) -> bool:
        """Whether a value holds memory that the op has taken with `empty`, and not written."""
        one, other = (self.eager(Variation(fill=way)).values for way in range(2))
        return not are_same(one, other)

    def tested(self, vary: Variation) -> Run:
        raise NotImplementedError("an op's facts allow no retry")

    def draw_alike(self) -> bool:
        """Says no: numbers are drawn in the order of memory."""
        return False

    def difference(self, got: OpRun, notes: list[Note]) -> Fault | None:
        """Returns the first. Without a schema, an op may spare an input that it could overwrite."""
        plan = self.call.plan
        spared = [name for name in got.inputs if plan.may_spare(name) and not got.wrote_to(name)]
        want, ours = (Run(run.values, run.plain) for run in (self.want, got))
        ignore = {"strides", "aliasing", *(("mutation", name) for name in spared)}
        comparison = compare(self, want, ours, ignore)
        notes += comparison.notes
        if not comparison.faults:
            return None
        fault = comparison.faults[0]
        if fault.kind == "mutation" and not self.want.wrote_to(str(fault.argument)):
            message = f"it overwrites {fault.argument}, which {plan.sample} leaves alone"
            return Fault(fault.kind, message, fix="write to a copy, whatever the layout")
        if fault.kind == "mutation" and not got.wrote_to(str(fault.argument)):
            message = f"its update of {fault.argument} is lost"
            return Fault(fault.kind, message, fix="copy the result back, or write by the strides")
        if (name := fault.argument) in want.plain:
            message = f"{name} is {got.plain[name]!r}, in {plan.sample} {want.plain[name]!r}"
            return Fault(fault.kind, message)
        return dataclasses.replace(fault, message=f"against {plan.sample}, {fault.message}")
