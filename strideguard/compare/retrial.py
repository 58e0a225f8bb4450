"""Tells a rare rounding from a fault, by trying the compiled code on other values.

In a trained model, one rounding can tip a softmax or a ReLU and move the gradients by half their
size, too seldom for a few eager runs to meet it. That hangs on the last bits of the inputs, whereas
a wrong layout is wrong for any values.
"""

from __future__ import annotations

from collections.abc import Callable

from ..tensors.variation import Variation
from .closeness import Gap, moved_by
from .runs import Key, Run

Rerun = Callable[[Variation], Run]
_TRIALS = 6
_UNMOVED = Variation(
    perturb=1e-30
)  # the same values, in copies that are made as perturbed ones are


def rare_roundings(
    gaps: dict[Key, Gap],
    compiled: Rerun,
    eager: Rerun,
    perturb: float,
    is_fault: Callable[[Key, Gap], object],
) -> set[Key]:
    """The differences that go when the inputs are perturbed, and only then."""
    left = {key: gap for key, gap in gaps.items() if gap.is_finite()}

    def gone_with(vary: Variation) -> dict[Key, Gap]:
        ours, eagers = compiled(vary).values, eager(vary).values
        rests = ((k, Gap(moved_by((ours[k], eagers[k]), g.want), g.want)) for k, g in left.items())
        return {k: left[k] for k, rest in rests if left[k].dwarfs(rest) and not is_fault(k, rest)}

    gone: dict[Key, Gap] = {}
    try:
        for seed in range(_TRIALS):
            if not left:
                break
            gone |= gone_with(Variation(perturb=perturb, seed=seed, only=frozenset(left)))
            left = {key: gap for key, gap in left.items() if key not in gone}
        again = compiled(_UNMOVED).values if gone else {}
        return {key for key, gap in gone.items() if gap.is_repeated_by(again[key])}
    except Exception:  # such as a lack of memory: nothing speaks for the code, and the faults stand
        return set()
