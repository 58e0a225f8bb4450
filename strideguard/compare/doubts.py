"""The rules by which a value that is not equal is inconclusive: eager is not sure of it either."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..tensors.variation import Variation
from . import thresholds as th
from .distance import Gap, is_discrete
from .evidence import Evidence
from .rules import errs_one_way, exact_values
from .runs import Key, Run

Doubt = Callable[[Evidence, Key, Gap | None], bool]  # without a gap, the sizes or numbers differ


def overflows_float16(run: Run) -> bool:
    """Whether its gradients do, as in a step that `GradScaler` skips."""
    gradients = (tensor for (kind, _), tensor in run.values.items() if kind == "gradient")
    return not all(tensor.isfinite().all() for tensor in gradients)


def _is_junk(tensor: Tensor) -> bool:
    if not (tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel()):
        return False
    least, most = map(float, tensor.detach().nan_to_num(0, 0, 0).aminmax())
    return most > th.HUGE or th.LEAST_MASK < least < -th.HUGE


def _is_spoilt(evidence: Evidence, key: Key) -> bool:
    want = evidence.want.values[key]
    if key[0] != "mutation" and want.isnan().any():
        return True
    wide = evidence.value(key, Variation(torch.float64))
    return wide is not None and not Gap(wide.to(want.dtype), want).is_near(th.OVERFLOWED)


def overflow(evidence: Evidence, key: Key, gap: Gap | None) -> bool:
    """Whether eager overflows, after which it is up to the kernels which values are NaN.

    Huge inputs count only if they reach a value: in a cache they are masked.
    """
    may_overflow = torch.float16 in evidence.facts.dtypes and key[0] == "gradient"
    if may_overflow and overflows_float16(evidence.want):
        return True
    if evidence.has_junk is None:
        keys = evidence.in_doubt & evidence.want.values.keys()
        is_given = any(map(_is_junk, evidence.facts.inputs))
        evidence.has_junk = is_given and any(_is_spoilt(evidence, each) for each in keys)
    return evidence.has_junk


def _changes(evidence: Evidence, key: Key, one: Run, other: Run) -> bool:
    if key not in evidence.want.values:
        return len({run.plain[key[1]] for run in (one, other) if key[1] in run.plain}) > 1
    if key not in one.values or key not in other.values:
        return False
    return not Gap(one.values[key], other.values[key]).is_near(evidence.coarsest)


def _changes_with_the_seed(evidence: Evidence, key: Key) -> bool:
    runs = (evidence.run(Variation(reseed=n + 1)) for n in range(evidence.facts.reseeds))
    return any(_changes(evidence, key, run, evidence.want) for run in runs)


def nondeterminism(evidence: Evidence, key: Key, gap: Gap | None) -> bool:
    """Whether it changes from run to run, with the same random numbers."""
    if not _changes_with_the_seed(evidence, key):
        return False
    return _changes(evidence, key, evidence.run(Variation()), evidence.want)


def random_numbers(evidence: Evidence, key: Key, gap: Gap | None) -> bool:
    """Whether it depends on random numbers that may not have been the same on both sides."""
    return _changes_with_the_seed(evidence, key) and not evidence.runner.draw_alike()


def uninitialized(evidence: Evidence, key: Key, gap: Gap | None) -> bool:
    """Whether it shows memory from `empty`. Two plain runs often get the very same memory."""
    if not evidence.facts.may_call_empty:
        return False
    return _changes(evidence, key, *(evidence.run(Variation(fill=way)) for way in range(2)))


def _size(key: Key, run: Run) -> Any:
    return run.values[key].shape if key in run.values else run.plain.get(key[1])


def _apart(size: Any, eagers: Any) -> int:
    if isinstance(size, int) and isinstance(eagers, int):
        return abs(size - eagers)
    if isinstance(size, tuple) and isinstance(eagers, tuple) and len(size) == len(eagers):
        return sum(map(_apart, size, eagers))
    return int(size not in (None, eagers))


def _tipped(evidence: Evidence) -> Iterator[Variation]:
    return (vary for pair in evidence.opposites() for vary in pair)


def tipped_size(evidence: Evidence, key: Key, gap: Gap | None) -> bool:
    """Whether a rounding moves its size, or a count, about as far, as after `nonzero`."""
    size = _size(key, evidence.want)
    if not (ours := _apart(_size(key, evidence.got), size)):
        return False
    runs = map(evidence.run, [*_tipped(evidence), *evidence.fused(), Variation(torch.float64)])
    return any(ours <= th.SLACK * _apart(_size(key, run), size) for run in runs)


def tipped_whole(evidence: Evidence, key: Key, gap: Gap | None) -> bool:
    """Whether it errs one way, and one rounding moves all of eager's alike, as in a `cumsum`."""
    if not (gap and gap.is_near_miss and errs_one_way(evidence, key, gap, gap.got)):
        return False
    tipped = (evidence.value(key, vary) for vary in _tipped(evidence))
    tol = evidence.tolerance(key)
    return any(each is not None and Gap(gap.got, each).is_near(tol) for each in tipped)


def no_wider_run(evidence: Evidence, key: Key, gap: Gap | None) -> bool:
    """Whether a coarser type on the way could explain it, and no run can show if it does."""
    if not gap or is_discrete(gap.want) or not gap.is_near(evidence.coarsest):
        return False
    return all(exact is None for exact in exact_values(evidence, key, gap))


# Each with what it says of the value.
DOUBTS: dict[Doubt, str] = {
    overflow: "which overflows in eager, or is spoilt by huge numbers among the inputs",
    nondeterminism: "which changes from run to run in eager too",
    random_numbers: "which is random",
    uninitialized: "which holds uninitialized memory",
    tipped_size: "whose size changes with rounding",
    tipped_whole: "which changes with rounding as a whole",
    no_wider_run: "whose rounding is unknown, since the program cannot run in a wider type",
}
