"""The two runs that are compared, and the further ones that the rules ask for."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from ..process.budget import OverBudget
from ..process.errors import Broken, NoMemory, Unchecked, log_discarded
from ..process.torch_errors import brief, is_crash, is_out_of_memory
from ..tensors.storage import set_aside, storage_id
from ..tensors.variation import Variation
from . import thresholds
from .distance import Size, scale_of
from .runner import Runner
from .runs import Key, Run

Proven = dict[Key, Size]  # relative distances that further runs have shown to be rounding


class Evidence:
    """Each further run is made once, and holds only the values that are still in doubt."""

    def __init__(
        self, runner: Runner, want: Run, got: Run, proven: Proven | None = None, owns: bool = False
    ) -> None:
        """If it `owns` the run `want`, gradients in that make room for the further runs."""
        self._owns = owns
        self.runner, self.facts = runner, runner.facts
        self.want, self.got, self.proven = want, got, proven
        self.in_doubt: set[Key] = set()
        self.has_halves = thresholds.has_halves(self.facts.dtypes)
        self.can_fuse = self.facts.can_fuse and self.has_halves
        self.coarsest = thresholds.tolerance([*self.facts.dtypes, *self.facts.hidden])
        # A cast to float8 is no rounding, but a jump that is meant.
        self.meant = [dtype for dtype in self.facts.dtypes if dtype.itemsize > 1]
        self.has_junk: bool | None = None  # among the inputs, and it reaches a value; found once
        self._runs: dict[tuple[bool, Variation], Run] = {}

    def tolerance(self, key: Key) -> float:
        return thresholds.tolerance([self.want.values[key].dtype, *self.facts.hidden])

    @functools.cached_property
    def scale(self) -> float:
        """The size of the inputs."""
        return scale_of(self.facts.inputs)

    @functools.cached_property
    def _gradients_scale(self) -> float:
        return scale_of(t for (kind, _), t in self.want.values.items() if kind == "gradient")

    def negligible(self, key: Key) -> float:
        """Returns the size of a gradient that is nothing beside the others. Results have none."""
        return self.coarsest * self._gradients_scale if key[0] == "gradient" else 0

    def settle(self, key: Key) -> None:
        self.in_doubt.discard(key)
        if self._owns and key[0] == "gradient":
            self.negligible(key)  # which needs them all, once
            del self.want.values[key]
        for run in self._runs.values():
            run.values.pop(key, None)

    def _spare(self) -> list[Tensor]:
        """Returns the gradients of earlier runs that a further one does not use."""
        used = set(map(storage_id, [*self.facts.inputs, *self.got.values.values()]))
        values = (pair for run in (self.want, *self._runs.values()) for pair in run.values.items())
        gradients = (tensor for (kind, _), tensor in values if kind == "gradient")
        return [tensor for tensor in gradients if storage_id(tensor) not in used]

    def run(self, vary: Variation, tested: bool = False) -> Run:
        """Returns a run of eager or of the tested code, which is empty if there can be none."""
        if (tested, vary) not in self._runs:
            make = self.runner.tested if tested else self.runner.eager
            try:
                with set_aside(self._spare() if self._owns else ()):
                    made = make(vary._replace(only=frozenset(self.in_doubt)))
            except Exception as error:
                if not tested:  # or else nothing speaks for that code, and its faults stand
                    _raise_unless_the_programs(error)
                log_discarded(error, f"a further run with {vary}")
                made = Run()
            kept = {key: made.values[key] for key in self.in_doubt & made.values.keys()}
            self._runs[tested, vary] = Run(kept, made.plain)
        return self._runs[tested, vary]

    def value(self, key: Key, vary: Variation, tested: bool = False) -> Tensor | None:
        """Returns that run's value, if it has one of eager's shape."""
        found = self.run(vary, tested).values.get(key)
        return found if found is not None and found.shape == self.want.values[key].shape else None

    def fused(self) -> Iterator[Variation]:
        seeds = range(self.facts.samples if self.can_fuse else 0)
        return (Variation(fused=True, seed=seed) for seed in seeds)

    def perturbed(self) -> Iterator[Variation]:
        """Yields inputs that differ within the tolerance. In float32, later ones differ more."""
        for seed in range(self.facts.samples):
            growth = 1 if self.has_halves else 2 ** (seed // 2)
            yield Variation(perturb=thresholds.PERTURBATION * self.coarsest * growth, seed=seed)

    def opposites(self) -> Iterator[tuple[Variation, Variation]]:
        """Yields pairs of which one moves a near tie towards its tipping point."""
        tolerance = thresholds.tolerance([*self.meant, *self.facts.hidden])
        is_coarse = thresholds.has_halves(self.meant)
        for seed in range(self.facts.samples // 2):
            size = tolerance * (
                thresholds.PERTURBATION if is_coarse else thresholds.TIPPING * 2**seed
            )
            yield Variation(perturb=size, seed=seed), Variation(perturb=-size, seed=seed)

    def wider(self) -> list[Variation]:
        """Returns the runs in wider types, the cheaper one first."""
        dtypes = [torch.float32, torch.float64] if self.has_halves else [torch.float64]
        return [Variation(dtype) for dtype in dtypes]


def _raise_unless_the_programs(error: Exception) -> None:
    """Raises, unless the program cannot be varied so, as for want of a float64 kernel."""
    if is_out_of_memory(error):
        why = "the run that its rounding is judged by does not fit in memory"
        raise NoMemory(f"{why}: {brief(error)}") from error
    if isinstance(error, OverBudget) or is_crash(error):
        raise error
    if not isinstance(error, Unchecked):
        raise Broken(f"the check itself failed: {brief(error)}") from error
