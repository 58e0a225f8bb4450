"""The rules by which a value is equal to eager's, cheapest first, as docs/harness.md lists them.

A rule yields a bound for each piece of evidence that it finds, and passes the value at the first
that holds. Most bound the error by the *spread*: how far another sound run is from eager's.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..tensors.variation import Variation
from . import thresholds as th
from .distance import Gap, Size, is_discrete, moved_by
from .evidence import Evidence
from .runs import Key
from .verdict import Bound

Rule = Callable[[Evidence, Key, Gap], Iterator[Bound]]
_UNMOVED = Variation(perturb=1e-30)  # the same values, in copies made as perturbed ones are


def _spread(gap: Gap, sound: Tensor | None, widest: float, negligible: float = 0) -> Size | None:
    """Returns how far a `sound` result is from eager's, unless that is over `widest` of itself.

    A value that is `negligible` is the rounding of terms that cancel, and may change wholly.
    """
    if sound is None:
        return None
    spread = gap.size_of(sound, gap.want)
    widest = max(widest, th.SLACK) if gap.size.largest <= negligible else widest
    return spread if spread.rms <= widest * gap.size.rms else None


def _slack(gap: Gap, of_floats: float) -> float:
    return th.EVEN_SLACK if is_discrete(gap.want) else of_floats


def as_before(evidence: Evidence, key: Key, gap: Gap) -> Iterator[Bound]:
    """Allows about what an earlier call of the same graph has shown to be rounding."""
    if evidence.proven and not gap.huge and (before := evidence.proven.get(key)):
        average, worst = (min(x, evidence.coarsest) for x in before.times(*th.AS_BEFORE))
        yield gap.within(gap.size.times(average, worst))


def tolerance(evidence: Evidence, key: Key, gap: Gap) -> Iterator[Bound]:
    """Allows each element its dtype's tolerance."""
    yield gap.each_within(evidence.tolerance(key))


def half_gradient(evidence: Evidence, key: Key, gap: Gap) -> Iterator[Bound]:
    """Gives a few gradients that eager has rounded to the half type that type's tolerance.

    Such values, as of a classifier's bias, move by whole steps or not at all, so no run tells much.
    """
    want, is_bfloat16 = gap.want, evidence.coarsest > th.TOLERANCE[torch.half]
    half = torch.bfloat16 if is_bfloat16 else torch.half
    applies = evidence.can_fuse and key[0] == "gradient" and gap.numel <= th.FEW
    if applies and want.is_floating_point() and torch.equal(want.to(half).to(want.dtype), want):
        yield gap.within(gap.size.times(th.TOLERANCE[half], th.TOLERANCE[half]))


def fused(evidence: Evidence, key: Key, gap: Gap) -> Iterator[Bound]:
    """Allows the spread of an eager run that rounds its half types as fused code does."""
    count, widest = gap.numel, th.ANOTHER_PROGRAM * evidence.coarsest
    for vary in evidence.fused():
        if (sound := evidence.value(key, vary)) is None:
            return
        if spread := _spread(gap, sound, widest, evidence.negligible(key)):
            is_lumpy = spread.rms * count**0.5 <= th.LUMPS**0.5 * spread.largest
            slack = th.SLACK if count <= th.FEW else th.LUMPY_SLACK if is_lumpy else th.EVEN_SLACK
            average, worst = spread.times(_slack(gap, slack), th.SLACK)
            one_step = evidence.coarsest / 2 * gap.size.largest
            yield gap.within(Size(average, max(worst, one_step)), sound)
        if not gap.is_near_miss:
            return


def _of_perturbed_inputs(
    evidence: Evidence, key: Key, gap: Gap, most: int | None = None
) -> Iterator[Bound]:
    for vary in itertools.islice(evidence.perturbed(), most):
        sound, negligible = evidence.value(key, vary), evidence.negligible(key)
        if spread := _spread(gap, sound, th.WIDEST_SPREAD, negligible):
            yield gap.within(spread.times(_slack(gap, th.SLACK), th.SLACK), sound)
        if not (gap.is_near_miss or gap.numel <= th.FEW):
            return


def _may_have_kinks(evidence: Evidence, key: Key) -> bool:
    """Whether it can jump where a rounding takes a value across the kink of a ReLU or a maximum.

    In half types, fused runs cross such kinks too.
    """
    return key[0] == "gradient" and not evidence.has_halves


def perturbed(evidence: Evidence, key: Key, gap: Gap) -> Iterator[Bound]:
    """Allows the spread of eager on perturbed inputs, where its one rounding says little.

    That is so for a few values in a half type, such as a loss, and for float32 gradients. These get
    one such run here, since after that a wider run is the likelier to settle them.
    """
    is_coarse = evidence.has_halves or th.has_halves(evidence.facts.hidden)
    if is_coarse and gap.numel <= th.FEW:
        yield from _of_perturbed_inputs(evidence, key, gap)
    elif _may_have_kinks(evidence, key):
        yield from _of_perturbed_inputs(evidence, key, gap, most=1)


def _is_gross(evidence: Evidence, key: Key, gap: Gap) -> bool:
    """Whether it is off by much of its size, and far more than perturbed inputs move eager."""
    if gap.error.rms <= th.WIDEST_SPREAD * gap.size.rms:
        return False
    sound = evidence.value(key, next(evidence.perturbed()))
    return sound is not None and 0 < th.SLACK**2 * gap.size_of(sound, gap.want).rms < gap.error.rms


def exact_values(evidence: Evidence, key: Key, gap: Gap) -> Iterator[Tensor | None]:
    """Yields the value in each wider type. A gross fault is spared float64, which can be slow."""
    for vary in evidence.wider():
        if vary.widen != torch.float64 or not _is_gross(evidence, key, gap):
            yield evidence.value(key, vary)


def _flips(gap: Gap, exact: Tensor) -> Iterator[Bound]:
    count = gap.numel
    if (flips := sum(gap.count(exact))) <= th.MOST_FLIPS * count:
        yield Bound("share", sum(gap.count(gap.got)) / count, (th.SLACK + 1) * flips / count)


def wider(evidence: Evidence, key: Key, gap: Gap) -> Iterator[Bound]:
    """Allows the spread of eager in a wider type, which is eager's own error.

    If the program has no such run, one on perturbed inputs stands in.
    """
    tol, found = evidence.tolerance(key), []
    for exact in exact_values(evidence, key, gap):
        found.append(exact is not None)
        if exact is not None and is_discrete(gap.want):
            yield from _flips(gap, exact)
        elif exact is not None:
            spread, true = gap.size_of(exact, gap.want), gap.size_of(exact)
            is_all_rounding = true.rms < th.CANCELLED_REST * spread.rms < float("inf")
            if is_all_rounding or spread.rms <= th.ANOTHER_PROGRAM * evidence.coarsest * true.rms:
                sizes = spread.times(th.SLACK, th.SLACK), true.times(tol, th.WORST_ELEMENT * tol)
                yield gap.within(Size(*map(sum, zip(*sizes, strict=True))), exact)
    if found and not any(found) and not is_discrete(gap.want):
        yield from _of_perturbed_inputs(evidence, key, gap)


def cancellation(evidence: Evidence, key: Key, gap: Gap) -> Iterator[Bound]:
    """Allows the rounding of terms whose true sum is 0, which eager was lucky to miss."""
    most = th.CANCELLED_REST * evidence.tolerance(key) * evidence.scale
    if not is_discrete(gap.want) and gap.error.largest <= most:
        for exact in exact_values(evidence, key, gap):
            if exact is not None and gap.size_of(exact).largest < th.CANCELLED * gap.error.largest:
                yield gap.within(Size(most, most))


def errs_one_way(evidence: Evidence, key: Key, gap: Gap, tensor: Tensor) -> bool:
    """Whether nearly all of a tensor lies on one side of eager's, in a program with no halves."""
    count = gap.numel
    if count <= th.ONE_WAY_LEAST or th.has_halves(evidence.meant):
        return False
    return max(gap.count(tensor, evidence.tolerance(key))) >= th.ONE_WAY * count


def jump(evidence: Evidence, key: Key, gap: Gap) -> Iterator[Bound]:
    """Allows as much as a rounding tips eager's `round`, `argmax` or comparison.

    What is smooth cancels between opposite perturbations, so it gains no tolerance. A gradient that
    may have kinks gets the rest of the runs of `perturbed` first.
    """
    if _may_have_kinks(evidence, key):
        yield from _of_perturbed_inputs(evidence, key, gap)
    is_hidden_by_noise = th.has_halves(evidence.meant) and not is_discrete(gap.want)
    if gap.want.is_quantized or is_hidden_by_noise or not gap.is_near_miss:
        return
    if errs_one_way(evidence, key, gap, gap.got):
        return
    for pair in evidence.opposites():
        up, down = (evidence.value(key, vary) for vary in pair)
        if up is None or down is None:
            continue
        if spread := _spread(gap, moved_by((up, gap.want), down), th.WIDEST_SPREAD):
            yield gap.within(spread.times(th.EVEN_SLACK, th.SLACK))


def rare_rounding(evidence: Evidence, key: Key, gap: Gap) -> Iterator[Bound]:
    """Allows a difference that goes when both sides get perturbed inputs, and only then.

    In a trained model, one rounding can tip a softmax or a ReLU and move the gradients by half
    their size, too seldom for a few eager runs to meet it. That hangs on the last bits of the
    inputs, whereas wrong code is wrong for any values.
    """
    if not (evidence.can_fuse and evidence.facts.can_retry and gap.error.rms < float("inf")):
        return
    for vary in evidence.perturbed():
        ours = evidence.value(key, vary, tested=True)
        if ours is None or (eagers := evidence.value(key, vary)) is None:
            return
        rest = gap.of(moved_by((ours, eagers), gap.want))
        if not any(th.EVEN_SLACK * x <= y for x, y in zip(rest.error, gap.error, strict=True)):
            continue
        earlier = itertools.takewhile(lambda rule: rule is not rare_rounding, RULES)
        bounds = (bound for rule in earlier for bound in rule(evidence, key, rest))
        if bound := next((each for each in bounds if each.holds), None):
            again = evidence.value(key, _UNMOVED, tested=True)
            moved = gap.size_of(again, gap.got) if again is not None else gap.error
            if all(th.SLACK * x <= y for x, y in zip(moved, gap.error, strict=True)):
                yield bound
            return


RULES: list[Rule] = [
    as_before,
    tolerance,
    half_gradient,
    fused,
    perturbed,
    wider,
    cancellation,
    jump,
    rare_rounding,
]
