"""Every number that a verdict depends on, with its reason.

`tests/harness/test_rules.py` has, under each name, a pair of results whose verdict hangs on it.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

# Relative to the values: about 1,000 rounding steps of float32, and 2 of a half type.
TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
FLOAT8_TOLERANCE = 0.125  # one step

# Masks hold -1e4, -1e9 or the least float. Elements from one of these sizes on are masked ones if
# all others are MASK_GAP times smaller, which values that are merely large never are.
MASK_SIZES = (2.0**13, 2.0**29)
MASK_GAP = 32

# Times the spread of one other sound run, since two samples of rounding are seldom alike.
SLACK = 4
# For the average of many values, which varies less; for integers, four times as many flips.
EVEN_SLACK = 2
# For an average that at most LUMPS outliers make up, as a trained model's do.
LUMPY_SLACK, LUMPS = 3, 16
# Up to so many values, such as a loss, one eager run may just have been lucky.
FEW = 64
# Rounding adds noise and leaves the norm, so this much of it is a fault even amid more noise.
NORM_CHANGE = 0.04

# Of the values: further off, it is no unlucky sample of rounding, and gets no more runs.
NEAR_MISS = 0.5
# Of the values: what a perturbation moves further hangs on the very bits of its inputs.
WIDEST_SPREAD = 0.2
# Tolerances between two eager runs, beyond which the other type has made it another program.
ANOTHER_PROGRAM = 100
# Tolerances at the worst of many elements, beside a run in a wider type.
WORST_ELEMENT = 10
# Of the elements: if more flip in a wider type, that run is another program too.
MOST_FLIPS = 0.1

# A true value counts as 0 if it is this small beside its error.
CANCELLED = 1e-3
# Of the tolerance and the size of the inputs: what may be left of terms that cancel.
CANCELLED_REST = 0.1

# Of the tolerance. Inputs move by about a step of a half type,
PERTURBATION = 1 / 4
# and to tip a float32 tie, by about ten steps.
TIPPING = 1 / 100
# Of more than ONE_WAY_LEAST elements: if so many err in one direction, no single tie has tipped.
ONE_WAY, ONE_WAY_LEAST = 0.9, 16

# Times a distance that was shown to be rounding: on average, and at the worst element.
AS_BEFORE = (2, 4)

# Inputs beyond this, but for the least floats that masks hold, look like memory from `empty`.
HUGE, LEAST_MASK = 2.0**40, -3.3e38
# Of the values: so far from its run in float64, eager has overflowed too.
OVERFLOWED = 0.25


def tolerance(dtypes: Iterable[torch.dtype]) -> float:
    """Returns that of the coarsest of these types."""
    real = (d.to_real() for d in dtypes if d.is_floating_point or d.is_complex)
    return max((TOLERANCE.get(d, FLOAT8_TOLERANCE) for d in real), default=TOLERANCE[torch.float64])


def has_halves(dtypes: Iterable[torch.dtype]) -> bool:
    return any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in dtypes)
