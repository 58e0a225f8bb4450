"""How one run departs from eager's, by more than rounding."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from ..process.errors import Unchecked
from ..process.torch_errors import brief, is_out_of_memory
from ..report.report import Fault
from ..tensors.layout import Layout
from ..tensors.variation import Variation
from . import closeness
from .closeness import Gap
from .retrial import Rerun, rare_roundings
from .runs import Key, Run

Proven = dict[Key, tuple[float, float]]  # the distances that another run has shown to be rounding
Negligible = Callable[[str], float]  # the size below which a value of that kind is
_FUSED = Variation(fused=True)
_PERTURBATIONS = 6
_LEEWAY = 2, 4  # times a proven distance: on average, and at the worst element, which varies more


class Judge:
    """Tells one run's differences from rounding, by running eager again with other rounding."""

    def __init__(
        self,
        rerun: Rerun,
        dtypes: Collection[torch.dtype],
        uses_tf32: bool,
        scale: float,
        proven: Proven | None = None,
        can_fuse: bool = True,
        retry: Rerun | None = None,
    ) -> None:
        """`dtypes` are all that the program computes in, and `scale` is the size of its inputs.

        `proven` is shared by the judges of one graph's calls. `can_fuse` is said of `rerun`.
        `retry` runs the code that is judged, if that may run again.
        """
        self._rerun, self._scale, self._proven = rerun, scale, proven
        self._tf32 = [torch.float16] * uses_tf32  # which has the same 10 bits
        self.coarsest = closeness.tolerance([*dtypes, *self._tf32])
        self._perturb = self.coarsest / 4
        self._has_halves = closeness.has_halves(dtypes)
        # A cast to float8 is no rounding here, but a jump that is meant.
        meant = [dtype for dtype in dtypes if dtype.itemsize > 1]
        self._is_coarse = closeness.has_halves(meant)
        self._nudge = closeness.tolerance([*meant, *self._tf32]) / (4 if self._is_coarse else 100)
        self._can_fuse = can_fuse and self._has_halves
        self._runs: dict[Variation, Run] = {}
        self.in_doubt: frozenset[Key] | None = None  # further runs may leave out the others
        self._retry = retry if self._can_fuse else None

    def _run(self, vary: Variation) -> Run:
        if vary not in self._runs:
            try:
                self._runs[vary] = self._rerun(vary._replace(only=self.in_doubt))
            except Exception as error:
                if is_out_of_memory(error):
                    why = "the run that its rounding is judged by does not fit in memory"
                    raise Unchecked(f"{why}: {brief(error)}") from error
                self._runs[vary] = Run()  # not every op has a kernel for a wider type
        return self._runs[vary]

    def value(self, key: Key, vary: Variation) -> Tensor | None:
        return self._run(vary).values.get(key)

    def rounded_otherwise(self) -> Iterator[Run]:
        """Eager runs that differ only by rounding, made one by one."""
        fused = [_FUSED._replace(seed=n) for n in range(_PERTURBATIONS * self._can_fuse)]
        perturbed = [vary for pair in self._opposites() for vary in pair]
        return map(self._run, [*perturbed, *fused, Variation(torch.float64)])

    def _within_spread(self, key: Key, gap: Gap, perturbations: int, negligible: float = 0) -> bool:
        """Whether eager itself moves about as far, for inputs that differ within the tolerance."""
        for n in range(perturbations):
            size = self._perturb * (1 if self._has_halves else 2 ** (n // 2))
            perturbed = self.value(key, Variation(perturb=size, seed=n))
            if perturbed is not None and gap.is_within_spread(perturbed, negligible):
                return True
        return False

    def _opposites(self) -> Iterator[list[Variation]]:
        """Of each pair, one moves a near tie towards its tipping point."""
        for n in range(_PERTURBATIONS // 2):
            size = self._nudge * (1 if self._is_coarse else 2**n)
            yield [Variation(perturb=sign * size, seed=n) for sign in (1, -1)]

    def _jumps_as_far(self, key: Key, gap: Gap) -> bool:
        """Whether a rounding tips eager's `round`, `argmax` or comparison as far.

        What is smooth cancels between opposite perturbations, so it gains no tolerance.
        """
        is_discrete = closeness.is_discrete(gap.want)
        if gap.want.is_quantized or (self._is_coarse and not is_discrete) or not gap.is_near_miss():
            return False
        for pair in self._opposites():
            up, down = (self.value(key, vary) for vary in pair)
            if up is None or down is None or not up.shape == down.shape == gap.want.shape:
                continue
            if gap.is_within_spread(closeness.moved_by((up, gap.want), down), slack=2):
                return True
        return False

    def _is_like_rounding(self, key: Key, gap: Gap, negligible: Negligible, runs: int) -> bool:
        """A trained model's rounding has long tails, so a near miss gets more samples of it."""
        if not self._can_fuse:
            return False
        if key[0] == "gradient" and gap.is_of_a_widened_half(self.coarsest):  # a classifier's bias
            return True
        for n in range(runs):
            if (fused := self.value(key, _FUSED._replace(seed=n))) is None:
                break
            if gap.is_like_rounding(fused, self.coarsest, negligible(key[0])):
                self._remember(key, gap)
                return True
            if not gap.is_near_miss():
                break
        return False

    def _is_as_before(self, key: Key, gap: Gap) -> bool:
        if not (self._proven and key in self._proven):
            return False
        limits = zip(gap.distance(), self._proven[key], _LEEWAY, strict=True)
        return all(now <= min(times * before, self.coarsest) for now, before, times in limits)

    def _remember(self, key: Key, gap: Gap) -> None:
        if self._proven is None or not self._has_halves or not gap.want.is_floating_point():
            return
        if max(distance := gap.distance()) <= self.coarsest:
            self._proven[key] = distance

    def _tolerance(self, gap: Gap) -> float:
        return closeness.tolerance([gap.want.dtype, *self._tf32])

    def _passes_at_once(self, key: Key, gap: Gap, negligible: Negligible) -> bool:
        """Most values do, so further runs need to compute only a few gradients."""
        ways = [
            lambda: gap.is_near(self._tolerance(gap)),
            lambda: self._is_like_rounding(key, gap, negligible, runs=1),
        ]
        if _FUSED in self._runs:  # it then settles most values, and in fewer passes over them
            ways.reverse()
        return self._is_as_before(key, gap) or any(way() for way in ways)

    def _difference(self, key: Key, gap: Gap, negligible: Negligible) -> str | None:
        got, want, tol = gap.got, gap.want, self._tolerance(gap)
        # A gradient jumps where rounding takes a value across the kink of a ReLU or a maximum.
        jumps = key[0] == "gradient" and not self._has_halves
        # Of a loss, or a few values, eager's one error says little: it may just have been lucky.
        is_few = want.numel() <= closeness.FEW and (self._has_halves or bool(self._tf32))
        asked: list[torch.dtype] = []

        @functools.cache
        def is_sound() -> bool:  # by runs that are as fast as eager's own
            return (
                self._is_like_rounding(key, gap, negligible, _PERTURBATIONS)
                or (jumps and self._within_spread(key, gap, 1, negligible(key[0])))
                or (is_few and self._within_spread(key, gap, _PERTURBATIONS))
            )

        def exact(wide: torch.dtype) -> Tensor | None:
            asked.append(wide)
            return self.value(key, Variation(wide))

        for wide in [*[torch.float32] * self._has_halves, torch.float64]:  # the cheaper one first
            wider = functools.partial(exact, wide)
            how = closeness.difference(got, want, tol, wider, self._scale, self.coarsest, is_sound)
            if asked and not how:
                self._remember(key, gap)
            if not (how and asked):  # or else it is not about rounding
                return how
        if (jumps and self._within_spread(key, gap, _PERTURBATIONS)) or self._jumps_as_far(
            key, gap
        ):
            return None
        if any(vary.widen and run.values for vary, run in self._runs.items()):
            return how
        return closeness.difference(got, want, max(tol, self.coarsest))

    def _faults(self, gaps: dict[Key, Gap], negligible: Negligible) -> Iterator[Fault]:
        self.in_doubt = frozenset(gaps)
        difference = functools.partial(self._difference, negligible=negligible)
        found = {key: how for key, gap in gaps.items() if (how := difference(key, gap))}
        if self._retry:
            left = {key: gaps[key] for key in found}
            for key in rare_roundings(left, self._retry, self._rerun, self._perturb, difference):
                del found[key]
        for (kind, name), how in found.items():
            yield Fault(kind, f"{name} {how}", argument=name)

    def differences(self, want: Run, got: Run, ignore: Collection[Any] = ()) -> Iterator[Fault]:
        """How `got` departs from eager's run `want`. `ignore` holds kinds, and keys of values."""

        @functools.cache
        def negligible(kind: str) -> float:
            """Next to the other gradients. Results have no common unit."""
            kin = (t for (other, _), t in want.values.items() if other == kind == "gradient")
            return self.coarsest * closeness.scale_of(kin)

        gaps = {}
        for key, expected in want.values.items():
            if key[0] in ignore or key in ignore:
                continue
            if key not in got.values:
                yield Fault(key[0], f"{key[1]} is missing")
            elif not self._passes_at_once(key, gap := Gap(got.values[key], expected), negligible):
                gaps[key] = gap
        yield from self._faults(gaps, negligible)
        for name, value in want.plain.items():
            if name not in got.plain:
                yield Fault("values", f"{name} is missing")
            elif got.plain[name] != value:
                message = f"{name} is {got.plain[name]!r}, in eager {value!r}"
                yield Fault("values", message, argument=name)
        yield from (fault for fault in _layouts(want, got) if fault.kind not in ignore)


def _layouts(want: Run, got: Run) -> Iterator[Fault]:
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
