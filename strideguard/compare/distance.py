"""Measures how far a tensor is from eager's, a piece at a time and without its masked elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..tensors.storage import overruns
from . import thresholds
from .verdict import Bound

_CPU_PIECE, _GPU_PIECE = 2**20, 2**25  # elements: to stay in the cache, or to be worth a launch
_LEAST_NORM = 1e-15  # below it, the squares may have left the range of float32
_SAMPLE = 8  # elements along each dimension


def is_discrete(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized)


def _flat(tensor: Tensor) -> Tensor:
    """Returns its elements as real numbers that can be subtracted."""
    tensor = tensor.detach().resolve_conj()
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if is_discrete(tensor):
        return tensor.reshape(-1).long()
    return (tensor.float() if tensor.itemsize < 4 else tensor).reshape(-1)


def _pieces(tensor: Tensor) -> Iterator[Tensor]:
    """Yields the elements a few at a time, so that a comparison needs little memory of its own."""
    if tensor.numel() <= (_CPU_PIECE if tensor.is_cpu else _GPU_PIECE):
        yield _flat(tensor)
        return
    outermost = next(dim for dim, size in enumerate(tensor.shape) if size > 1)
    for half in tensor.chunk(2, outermost):
        yield from _pieces(half)


class Size(NamedTuple):
    """Of some values. NaN among them makes it infinite."""

    rms: float
    largest: float

    @classmethod
    def of(cls, pieces: Iterable[Tensor]) -> Size:
        total = largest = count = 0.0
        for piece in filter(len, pieces):
            norm = float(torch.linalg.vector_norm(piece)) if piece.is_floating_point() else 0
            least, most = map(float, piece.aminmax())
            if not math.isfinite(least + most):
                return INFINITE
            if (least or most) and not _LEAST_NORM < norm < math.inf:
                unit = max(-least, most)
                norm = float(torch.linalg.vector_norm(piece.double() / unit)) * unit
            total, largest = math.hypot(total, norm), max(largest, -least, most)
            count += len(piece)
        return cls(total / max(count, 1) ** 0.5, largest)

    def times(self, average: float, worst: float) -> Size:
        return Size(self.rms * average, self.largest * worst)


INFINITE = Size(math.inf, math.inf)


def scale_of(tensors: Iterable[Tensor]) -> float:
    """Returns the typical size of the largest of them, from a few elements of each."""
    samples = (t[(slice(_SAMPLE),) * t.dim()] for t in tensors if t.is_floating_point())
    return max((Gap(sample, sample).size.rms for sample in samples), default=0)


def moved_by(change: tuple[Tensor, Tensor], want: Tensor) -> Tensor:
    """Returns `want`, as far from itself as the first of the pair is from the second."""
    if want.dtype == torch.bool:
        return want ^ torch.ne(*change)
    wide = torch.long if is_discrete(want) else torch.float if want.itemsize < 4 else want.dtype
    return (change[0].to(wide) - change[1].to(wide) + want.to(wide)).to(want.dtype)


class Gap:
    """Between a result and eager's. Each size is found once, and only if it is needed.

    Where eager has NaN, an infinity or a mask's huge value, the element is *special*. It counts in
    no size, or one of them would widen the tolerance of all. With `huge`, only the huge ones count.
    """

    def __init__(self, got: Tensor, want: Tensor, huge: bool = False) -> None:
        self.got, self.want, self.huge = got, want, huge

    def of(self, other: Tensor) -> Gap:
        """Returns the gap between another result and eager's, in the same elements."""
        return Gap(other, self.want, self.huge)

    @property
    def is_alike(self) -> bool:
        """Whether the two can be compared element by element, which all else here needs."""
        got, want = self.got, self.want
        return got.shape == want.shape and got.dtype == want.dtype and not overruns(got)

    @functools.cached_property
    def is_exact(self) -> bool:
        pieces = zip(_pieces(self.got), _pieces(self.want), strict=True)
        return self.got is self.want or all(torch.equal(*pair) for pair in pieces)

    @functools.cached_property
    def _whole(self) -> Size:
        return Size.of(_pieces(self.want))

    @functools.cached_property
    def _special_from(self) -> float | None:
        """The magnitude from which elements are special, if any is."""
        if is_discrete(self.want) or self._whole.largest < thresholds.MASK_SIZES[0]:
            return None
        for limit in thresholds.MASK_SIZES:
            below, above = 0.0, math.inf
            for piece in _pieces(self.want):
                sizes = piece.abs()
                below = max(below, float(sizes.where(sizes < limit, 0).max()))
                above = min(above, float(sizes.where(sizes >= limit, math.inf).min()))
            if above >= thresholds.MASK_GAP * below:
                return limit
        return math.inf if self._whole == INFINITE else None

    def _counted(self, tensor: Tensor) -> Iterator[Tensor]:
        if (limit := self._special_from) is None:
            return _pieces(tensor)
        pairs = zip(_pieces(tensor), _pieces(self.want), strict=True)
        if self.huge:
            return (piece[want.isfinite() & (want.abs() >= limit)] for piece, want in pairs)
        return (piece[want.abs() < limit] for piece, want in pairs)

    @functools.cached_property
    def numel(self) -> int:
        """The number of elements that count."""
        is_whole = self._special_from is None
        return self.want.numel() if is_whole else sum(map(len, self._counted(self.want)))

    def size_of(self, tensor: Tensor, minus: Tensor | None = None) -> Size:
        """Measures a tensor of eager's shape, or its difference from another."""
        pieces = self._counted(tensor)
        return Size.of(pieces if minus is None else map(torch.sub, pieces, self._counted(minus)))

    @functools.cached_property
    def size(self) -> Size:
        return self._whole if self._special_from is None else self.size_of(self.want)

    @functools.cached_property
    def error(self) -> Size:
        return self.size_of(self.got, self.want)

    @functools.cached_property
    def _got(self) -> Size:
        return self.size_of(self.got)

    @property
    def relative(self) -> Size:
        """The error in units of eager's values, or as it is if those are all 0."""
        return self.error.times(1 / (self.size.rms or 1), 1 / (self.size.largest or 1))

    @property
    def is_near_miss(self) -> bool:
        """Whether it has something of eager's values."""
        return self.error.rms <= thresholds.NEAR_MISS * self.size.rms

    def non_finite_agree(self, exact: Tensor | None = None, tol: float = 0) -> bool:
        """Whether it has eager's NaNs and infinities, or else what a run in a wider type has."""
        if self.is_exact or is_discrete(self.want) or self._whole != INFINITE:
            return True
        sides = map(_pieces, (self.got, self.want, self.want if exact is None else exact))
        for got, want, other in zip(*sides, strict=True):
            close = [torch.isclose(got, to.to(got.dtype), tol, 0, True) for to in (want, other)]
            if not (close[0] | close[1] | want.isfinite()).all():
                return False
        return True

    def huge_part(self) -> Gap | None:
        """Returns the gap in the huge elements, if there are any and they have not been counted."""
        if self.huge or self.is_exact or self._special_from in (None, math.inf):
            return None
        return Gap(self.got, self.want, huge=True)

    def _by_element(self) -> Iterator[Tensor]:
        """Yields each error in units of its element's size and the typical one, together."""
        for got, want in zip(self._counted(self.got), self._counted(self.want), strict=True):
            errors, units = (got - want).abs_(), want.abs().add_(self.size.rms)
            if self.size.largest + self.size.rms > (most := torch.finfo(units.dtype).max):
                units.clamp_(max=most)
            yield errors.div_(units) if self.size.rms else errors

    def each_within(self, tol: float) -> Bound:
        """Bounds each element by itself. Integers have to be the same."""
        if self.is_exact:
            return Bound("element", 0, 0)
        if is_discrete(self.want):
            return Bound("worst", self.relative.largest, 0)
        worst = [float(each.max()) for each in self._by_element() if len(each)]
        distance = math.inf if math.isnan(sum(worst)) else max(worst, default=0)
        return Bound("element", distance, tol if self.size.rms else 0)

    def is_near(self, tol: float) -> bool:
        if not (self.is_alike and self.each_within(tol).holds and self.non_finite_agree()):
            return False
        return (huge := self.huge_part()) is None or huge.each_within(tol).holds

    def within(self, allowed: Size, sound: Tensor | None = None) -> Bound:
        """Returns the bound that comes nearest to failing.

        Given another `sound` result, the norm too is held to about as much change as that has.
        """
        ours, size = self.relative, self.size
        bounds = [
            Bound("average", ours.rms, allowed.rms / (size.rms or 1)),
            Bound("worst", ours.largest, allowed.largest / (size.largest or 1)),
        ]
        has_a_norm = size.rms and self.numel > thresholds.FEW and not is_discrete(self.want)
        is_amid_noise = thresholds.NORM_CHANGE < ours.rms <= bounds[0].allowed
        if sound is not None and has_a_norm and is_amid_noise and self.of(sound).is_near_miss:
            theirs = abs(self.size_of(sound).rms / size.rms - 1)
            most = thresholds.NORM_CHANGE + thresholds.EVEN_SLACK * theirs
            bounds.append(Bound("norm", abs(self._got.rms / size.rms - 1), most))
        return max(bounds, key=lambda bound: (not bound.holds, bound.excess))

    def count(self, tensor: Tensor, tol: float = 0) -> tuple[int, int]:
        """Counts the elements in which a tensor is above eager's, and those where it is below."""
        above = below = 0
        for piece, want in zip(self._counted(tensor), self._counted(self.want), strict=True):
            margin = tol * (want.abs() + self.size.rms) if want.is_floating_point() else 0
            above += int((piece > want + margin).sum())
            below += int((piece < want - margin).sum())
        return above, below

    def in_words(self, tol: float) -> str:
        """Says how the result differs."""
        got, want = self.got, self.want
        if got.shape != want.shape or got.dtype != want.dtype:
            return f"is {got.dtype} {tuple(got.shape)}, not {want.dtype} {tuple(want.shape)}"
        if overruns(got):
            return "reaches beyond the end of its memory"
        count, total, worst = 0, 0, 0.0
        for g, w in zip(_pieces(got), _pieces(want), strict=True):
            apart = g != w
            if w.is_floating_point():
                apart = ~torch.isclose(g, w, tol, tol * self.size.rms, equal_nan=True)
            count, total = count + int(apart.sum()), total + len(w)
            worst = max(worst, Size.of([g[apart].double() - w[apart].double()]).largest)
        return f"differs in {count} of {total} elements, by up to {worst:.3g}"
