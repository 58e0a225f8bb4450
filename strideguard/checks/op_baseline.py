"""Whether a call in another layout departs from the contiguous one by more than chance."""

from __future__ import annotations

import functools
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from ..compare import closeness
from ..compare.runs import Key
from ..process import gpu, isolate, torch_errors
from ..process.errors import Unchecked
from ..replay.op import OpRun, Runner
from ..replay.op_modes import Listed, OtherNumbers
from ..report.reasons import Note, Reason
from ..tensors.trees import tensors
from ..tensors.variation import PLAIN, Variation

WIDER = "the run in float64"
RERUN = "a further contiguous run"
_WIDE = Variation(torch.float64)
_TF32 = closeness.tolerance([torch.float16])
_SLOWEST = 30  # times the op's own time, for the run in float64; and as many tenths of a second


class Difference(NamedTuple):
    kind: str
    message: str
    argument: str | None = None
    fix: str | None = None


class Baseline:
    """The contiguous run, and the further ones that tell what its values are worth."""

    def __init__(self, runner: Runner, may_widen: bool) -> None:
        self.runner, self.want = runner, runner.run(dense=True)
        self._reruns: dict[tuple[int, Variation], dict[Key, Tensor]] = {}
        if not may_widen:
            self._reruns[0, _WIDE] = {}

    def _again(self, key: Key, seed: int = 0, vary: Variation = PLAIN) -> Tensor | None:
        if (seed, vary) not in self._reruns:
            if vary.widen:
                isolate.stage(WIDER, _SLOWEST * (self.want.seconds + 0.1))
            else:
                isolate.stage(RERUN)
            try:
                with OtherNumbers() if seed == 2 else nullcontext():
                    self._reruns[seed, vary] = self.runner.run(True, seed, vary).values
            except Exception as error:  # not every op has a float64 kernel
                if torch_errors.is_crash(error) or (
                    isinstance(error, Unchecked) and not vary.widen
                ):
                    raise
                self._reruns[seed, vary] = {}
            isolate.stage(RERUN)
        return self._reruns[seed, vary].get(key)

    def _varies(self, key: Key, tol: float) -> bool:
        want, reruns = self.want.values[key], (self._again(key, seed) for seed in (1, 2))
        return any(x is not None and closeness.difference(x, want, tol) for x in reruns)

    def _how(self, key: Key, got: Tensor, tol: float, scale: float) -> str | None:
        want = self.want.values[key]
        perturbed = functools.partial(self._again, key, 0, Variation(perturb=tol / 4))

        def exact() -> Tensor | None:  # an op's float64 path can be far slower than its own
            is_gross = closeness.is_gross(got, want, perturbed)
            return None if is_gross else self._again(key, vary=_WIDE)

        how = closeness.difference(got, want, tol, exact, scale)
        lacks_wide = how and want.is_floating_point() and self._reruns.get((0, _WIDE)) == {}
        if lacks_wide and (moved := perturbed()) is not None:
            return None if closeness.Gap(got, want).is_within_spread(moved) else how
        return how

    @functools.cached_property
    def _uses_tf32(self) -> bool:
        """Then the layout can decide whether a product is rounded to 10 bits."""
        devices = [t.device for t in tensors(self.runner.call) if t.dtype == torch.float32]
        if not gpu.has_tf32(devices):
            return False
        if gpu.may_use_tf32(devices, ["matmul"]):  # C++ may call cuBLAS unseen
            return True
        with Listed() as ops:
            launches = self.runner.run(dense=True).launches
        dots = [gpu.TRITON_DOT for launch in launches if launch.has_dot]
        return gpu.may_use_tf32(devices, [*ops.names, *dots])

    def _is_allowed_write(self, name: str, got: OpRun) -> bool:
        """Without a schema, an op may use a contiguous input as scratch space and spare others."""
        return not self.runner.plan.has_schema and not got.wrote_to(name)

    def difference(self, got: OpRun, notes: list[Note]) -> Difference | None:
        inputs = tensors(self.runner.call)
        scale = closeness.scale_of(inputs)
        for key, expected in self.want.values.items():
            kind, name = key
            if key not in got.values:
                return Difference(kind, f"against the contiguous run, {name} is missing")
            if kind == "mutation" and self._is_allowed_write(name, got):
                continue
            tol = closeness.tolerance([expected.dtype, *(t.dtype for t in inputs)])
            how = self._how(key, got.values[key], tol, scale)
            if how and tol < _TF32 and self._uses_tf32:
                how = self._how(key, got.values[key], tol := _TF32, scale)
            if not how:
                continue
            if kind == "mutation" and not self.want.wrote_to(name):
                message = f"it overwrites {name}, which the contiguous run leaves alone"
                return Difference(kind, message, fix="write to a copy, whatever the layout")
            if not self._varies(key, tol):
                return Difference(kind, f"against the contiguous run, {name} {how}")
            notes.append(
                Note(Reason.INCONCLUSIVE, f"the values of {name}, which change from call to call")
            )
        for name, value in self.want.plain.items():
            if (ours := got.plain.get(name)) != value:
                return Difference("values", f"{name} is {ours!r}, in the contiguous run {value!r}")
        return None
