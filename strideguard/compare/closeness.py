"""Whether two tensors differ by more than rounding."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..tensors.storage import overruns

# Relative to the size of the values: about 1,000 rounding steps for float32, 2 for half types.
_TOLERANCE = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
SLACK = 4  # times eager's own error
_WIDEST_SPREAD, _NEAR_MISS = 0.2, 0.5  # of the values
_ANOTHER_PROGRAM = 100  # tolerances between two eager runs
FEW, _LUMPS = 64, 16  # values
_CPU_PIECE, _GPU_PIECE = 2**20, 2**25  # elements: to stay in the cache, or to be worth a launch


def tolerance(dtypes: Iterable[torch.dtype]) -> float:
    """That of the coarsest of these types."""
    real = (d.to_real() for d in dtypes if d.is_floating_point or d.is_complex)
    return max((_TOLERANCE.get(d, 0.125) for d in real), default=_TOLERANCE[torch.float64])


def has_halves(dtypes: Iterable[torch.dtype]) -> bool:
    return any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in dtypes)


def _flat(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().resolve_conj()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    if tensor.is_floating_point() and tensor.itemsize < 4:
        tensor = tensor.float()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)


def _rms(values: Tensor) -> float:
    norm = float(torch.linalg.vector_norm(values)) if values.is_floating_point() else 0
    if not 1e-15 < norm < math.inf:  # the squares may have left the range of float32
        norm = float(torch.linalg.vector_norm(values.double()))
    return norm / max(len(values), 1) ** 0.5


def _largest(values: Tensor) -> float:
    if not len(values):
        return 0.0
    least, most = values.aminmax()
    return max(-float(least), float(most))


def scale_of(inputs: Iterable[Tensor]) -> float:
    """The size of the values that a program starts from, from a few of each tensor."""
    samples = (t[(slice(8),) * t.dim()] for t in inputs if t.is_floating_point())
    return max((_rms(_flat(sample).nan_to_num(0, 0, 0)) for sample in samples), default=0)


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """The elements a few at a time, so that a comparison needs little memory of its own."""
    if tensor.numel() <= (_CPU_PIECE if tensor.is_cpu else _GPU_PIECE):
        yield _flat(tensor)
        return
    outermost = next(dim for dim, size in enumerate(tensor.shape) if size > 1)
    for half in tensor.chunk(2, outermost):
        yield from _pieces(half)


def _numbers(tensor: Tensor) -> Iterator[Tensor]:
    """Pieces that can be subtracted."""
    return (piece if piece.is_floating_point() else piece.long() for piece in _pieces(tensor))


def is_discrete(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def moved_by(change: tuple[Tensor, Tensor], want: Tensor) -> Tensor:
    """`want`, as far from itself as the first of the pair is from the second."""
    if want.dtype == torch.bool:
        return want ^ torch.ne(*change)
    wide = torch.long if is_discrete(want) else torch.float if want.itemsize < 4 else want.dtype
    return (change[0].to(wide) - change[1].to(wide) + want.to(wide)).to(want.dtype)


class _Size(NamedTuple):
    rms: float
    largest: float


def _size(values: Tensor, minus: Tensor | None = None) -> _Size:
    """Of the values, or of their difference from others of the same shape."""
    pieces = _numbers(values)
    if minus is not None:
        pieces = map(torch.sub, pieces, _numbers(minus))
    norm = largest = count = 0.0
    for piece in pieces:
        norm = math.hypot(norm, _rms(piece) * len(piece) ** 0.5)
        largest, count = max(largest, _largest(piece)), count + len(piece)
    return _Size(norm / max(count, 1) ** 0.5, largest)


def _is_near(got: Tensor, want: Tensor, tol: float) -> bool:
    """Whether all values are within the tolerance. It is quick if they are finite."""
    if got is want or not want.numel():
        return True
    if is_discrete(want):
        return torch.equal(got, want)
    sizes = functools.cache(lambda: [*map(_rms, _pieces(want))])
    for g, w in zip(_pieces(got), _pieces(want), strict=True):
        over = float((g - w).abs_().sub_(w.abs(), alpha=tol).max())
        if not math.isfinite(over) or (over > 0 and not math.isfinite(sum(sizes()))):
            return not any(piece.any() for piece in _apart(got, want, tol))
        if over > 0 and over > tol * max(sizes()):
            return False
    return True


def _apart(got: Tensor, want: Tensor, tol: float) -> Iterator[Tensor]:
    """For each piece, which elements are outside the tolerance."""
    inexact = not is_discrete(want)
    atol = tol * max(_rms(w.nan_to_num(0, 0, 0)) for w in _pieces(want)) if inexact else 0
    for g, w in zip(_pieces(got), _pieces(want), strict=True):
        yield ~torch.isclose(g, w, tol, atol, equal_nan=True) if inexact else g != w


def _as_good_as_eager(
    got: Tensor, want: Tensor, exact: Tensor, tol: float, scale: float, inner: float
) -> bool:
    if not want.is_floating_point():  # an index or a mask can flip where two values nearly tie
        flips = int((want != exact).sum())
        return flips <= len(want) / 10 and int((got != exact).sum()) <= SLACK * flips
    if not math.isfinite(float(got.sum() + want.sum() + exact.sum())):
        finite = got.isfinite() & want.isfinite() & exact.isfinite()
        apart = [torch.cat([*_apart(got.to(to.dtype), to, tol)]) for to in (want, exact)]
        if (~finite & apart[0] & apart[1]).any():
            return False
        got, want, exact = got[finite], want[finite], exact[finite]
    ours, eagers, true = _size(got, exact), _size(want, exact), _size(exact)
    if true.largest < 1e-3 * ours.largest <= 1e-4 * tol * scale:
        return True  # the terms cancel, and this is their rounding, which eager was lucky to miss
    cancelled = true.rms < 0.1 * eagers.rms  # the true value is 0, and eager's is rounding
    if not cancelled and eagers.rms > _ANOTHER_PROGRAM * max(tol, inner) * true.rms:
        return False  # widened it is another program, so that run proves nothing
    on_average = ours.rms <= SLACK * eagers.rms + tol * true.rms
    return on_average and ours.largest <= SLACK * eagers.largest + 10 * tol * true.largest


class Gap:
    """Between a result and eager's. Each size is found once, and only if it is needed."""

    def __init__(self, got: Tensor, want: Tensor) -> None:
        self.got, self.want = got, want

    @property
    def _is_alike(self) -> bool:
        got, want = self.got, self.want
        return got.shape == want.shape and got.dtype == want.dtype and not overruns(got)

    @functools.cached_property
    def _error(self) -> _Size:
        return _size(self.got, self.want) if self._is_alike else _Size(math.inf, math.inf)

    @functools.cached_property
    def _eagers(self) -> _Size:
        return _size(self.want)

    def distance(self) -> tuple[float, float]:
        """On average and at the worst element, relative to the values. NaN makes it infinite."""
        error, size = self._error, self._eagers
        if size.rms and math.isfinite(error.rms + size.rms):
            return error.rms / size.rms, error.largest / size.largest
        return math.inf, math.inf

    def is_near(self, tol: float) -> bool:
        return self._is_alike and _is_near(self.got, self.want, tol)

    def is_finite(self) -> bool:
        return math.isfinite(self._error.rms)

    def dwarfs(self, other: Gap) -> bool:
        """On average, or at the worst element."""
        return any(2 * x <= ours for x, ours in zip(other._error, self._error, strict=True))

    def is_repeated_by(self, again: Tensor) -> bool:
        """Whether another result lies by ours, and far from eager's."""
        sizes = zip(Gap(again, self.got)._error, self._error, strict=True)
        return all(SLACK * moved <= ours for moved, ours in sizes)

    def is_of_a_widened_half(self, inner: float) -> bool:
        """Whether eager's few values are all of the half type, and within its tolerance, `inner`.

        They move by whole steps or not at all, so another run tells little.
        """
        want, half = self.want, torch.bfloat16 if inner > _TOLERANCE[torch.half] else torch.half
        is_half = want.numel() <= FEW and torch.equal(want.to(half).to(want.dtype), want)
        return is_half and max(self.distance()) <= tolerance([half])

    def is_near_miss(self) -> bool:
        """Whether it has something of eager's values."""
        return self.distance()[0] <= _NEAR_MISS

    def _spread(self, sound: Tensor, widest: float, negligible: float) -> _Size | None:
        """How far another `sound` result is from eager's, if that tells anything.

        A value that moves by more than `widest` of itself hangs on the very bits of its inputs. But
        one that is `negligible`, and stays so small, is the rounding of terms that cancel.
        """
        if sound.shape != self.want.shape:
            return None
        spread, size = _size(sound, self.want), self._eagers
        widest = max(widest, SLACK) if size.largest <= negligible else widest
        return spread if spread.rms <= widest * size.rms < math.inf else None

    def _is_within(self, spread: _Size, slack: float, at_worst: float = 0) -> bool:
        """`slack` is for the average. Of discrete values, 2 allows four times as many flips."""
        if is_discrete(self.want):
            slack = 2
        worst = max(SLACK * spread.largest, at_worst)
        return self._error.rms <= slack * spread.rms and self._error.largest <= worst

    def is_within_spread(
        self, perturbed: Tensor, negligible: float = 0, slack: float = SLACK
    ) -> bool:
        """Whether eager's result for perturbed inputs is about as far."""
        spread = self._spread(perturbed, _WIDEST_SPREAD, negligible)
        return spread is not None and self._is_within(spread, slack)

    def is_like_rounding(self, fused: Tensor, inner: float, negligible: float) -> bool:
        """Whether an eager run that rounds as fused code does is about as far.

        `inner` is the tolerance of the coarsest type on the way, which is two of its steps.
        """
        spread = self._spread(fused, _ANOTHER_PROGRAM * inner, negligible)
        if spread is None:
            return False
        # An average says less if a few values make it up, as a trained model's outliers do.
        count = self.want.numel()
        is_lumpy = spread.rms * count**0.5 <= _LUMPS**0.5 * spread.largest
        slack = SLACK if count <= FEW else 3 if is_lumpy else 2
        return self._is_within(spread, slack, at_worst=inner / 2 * self._eagers.largest)


def is_gross(got: Tensor, want: Tensor, perturbed: Callable[[], Tensor | None]) -> bool:
    """Whether `got` is off by much of its size, and far more than perturbed inputs move `want`."""

    def from_want(other: Tensor) -> float:
        return _size(other, want).rms

    ours = from_want(got)
    is_near = ours <= _WIDEST_SPREAD * from_want(torch.zeros_like(want))
    if is_near or (moved := perturbed()) is None or moved.shape != want.shape:
        return False
    sound = from_want(moved)
    return 0 < SLACK**2 * sound < ours or (math.isfinite(sound) and not math.isfinite(ours))


def difference(
    got: Tensor,
    want: Tensor,
    tol: float,
    exact: Callable[[], Tensor | None] = lambda: None,
    scale: float = 0,
    inner: float = 0,
    is_sound: Callable[[], bool] = bool,
) -> str | None:
    """How `got` differs from `want`, or None. `exact` gives the same value in a wider type.

    What is outside the tolerance still passes if it is about as near that value as eager is.
    `scale` is the size of the inputs, and `inner` the tolerance of the coarsest type on the way.
    `is_sound` is another way to pass, and is tried first.
    """
    if got.shape != want.shape or got.dtype != want.dtype:
        return f"is {got.dtype} {tuple(got.shape)}, not {want.dtype} {tuple(want.shape)}"
    if overruns(got):
        return "reaches beyond the end of its memory"
    if _is_near(got, want, tol) or is_sound():
        return None
    flat_got, flat_want, reference = _flat(got), _flat(want), exact()
    if (
        reference is not None
        and reference.shape == want.shape
        and _as_good_as_eager(flat_got, flat_want, _flat(reference), tol, scale, inner)
    ):
        return None
    apart = torch.cat([*_apart(flat_got, flat_want, tol)])
    worst = _largest(
        (flat_got[apart].double() - flat_want[apart].double()).nan_to_num(torch.inf, torch.inf)
    )
    return f"differs in {int(apart.sum())} of {len(apart)} elements, by up to {worst:.3g}"
