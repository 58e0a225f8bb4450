"""Whether two strided windows on one storage have an element in common, or one holds the other."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_MOST_STEPS = 2000


class Window(NamedTuple):
    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def meet(a: Window, b: Window) -> bool:
    """False only if they have none. A search that takes too long answers True."""
    if 0 in a.sizes or 0 in b.sizes:
        return False
    # With `b` walked backwards, the distance from the start of `a` is a sum of whole steps.
    distance, counts = b.offset - a.offset, collections.Counter[int]()
    for window, sign in ((a, 1), (b, -1)):
        for size, stride in zip(window.sizes, window.strides, strict=True):
            counts[abs(stride)] += size - 1
            distance += abs(stride) * (size - 1) * (stride * sign < 0)
    steps = sorted(((s, n) for s, n in counts.items() if s and n), reverse=True)
    waiting, budget = [(0, distance)], _MOST_STEPS
    while waiting:
        depth, left = waiting.pop()
        if left == 0:
            return True
        if depth < len(steps):
            stride, count = steps[depth]
            rest = sum(s * n for s, n in steps[depth + 1 :])
            taken = range(max(-((rest - left) // stride), 0), min(left // stride, count) + 1)
            if (budget := budget - len(taken)) < 0:
                return True
            waiting += [(depth + 1, left - n * stride) for n in taken]
    return False


def _extent(window: Window, period: int = 0) -> int:
    """From its first element to its last, without the dimensions that step by whole periods."""
    steps = zip(window.sizes, window.strides, strict=True)
    return sum((size - 1) * stride for size, stride in steps if not period or stride % period)


def _runs(spans: list[tuple[int, int, int]]) -> Iterator[list[int]]:
    """Of (first, last, name), the names of each run of spans that lie across one another."""
    run: list[int] = []
    end = -math.inf
    for first, last, name in sorted(spans):
        if first > end and run:
            yield run
            run = []
        run.append(name)
        end = max(end, last)
    yield run


def _neighbours(windows: Sequence[Window], names: list[int]) -> Iterator[list[int]]:
    """Groups that cannot meet each other: by address, then by the place within a row."""
    spans = [(windows[n].offset, windows[n].offset + _extent(windows[n]), n) for n in names]
    runs = list(_runs(spans))
    layouts = {windows[n][1:] for n in names}
    outermost = (
        max((s for n, s in zip(*each, strict=True) if n > 1), default=0) for each in layouts
    )
    if len(runs) == 1 and (period := math.gcd(*outermost)):
        origin = min(spans)[0]
        starts = {n: (windows[n].offset - origin) % period for n in names}
        spans = [(first, first + _extent(windows[n], period), n) for n, first in starts.items()]
        if all(last < period for _, last, _ in spans):
            runs = list(_runs(spans))
    if len(runs) == 1:
        yield names
    else:
        for run in runs:
            yield from _neighbours(windows, run) if len(run) > 1 else ()


def meeting(windows: Sequence[Window]) -> Iterator[tuple[int, int]]:
    """The positions of each pair that meets. Rows, columns or tiles cost no more than a sort."""
    names = [n for n, window in enumerate(windows) if 0 not in window.sizes]
    for group in _neighbours(windows, names) if len(names) > 1 else ():
        earlier: list[tuple[int, int]] = []
        for window, n in sorted((windows[n], n) for n in group):
            earlier = [each for each in earlier if each[0] >= window.offset]
            for _, m in earlier:
                distance = window.offset - windows[m].offset
                if meet(windows[m]._replace(offset=0), window._replace(offset=distance)):
                    yield m, n
            earlier.append((window.offset + _extent(window), n))


def _axes(window: Window) -> list[tuple[int, int]]:
    """Each stride with its size, largest first. Dimensions that follow on without a gap are one."""
    axes: list[tuple[int, int]] = []
    for stride, size in sorted(zip(window.strides, window.sizes, strict=True)):
        if axes and stride == axes[-1][0] * axes[-1][1]:
            axes[-1] = axes[-1][0], axes[-1][1] * size
        elif stride and size > 1:
            axes.append((stride, size))
    return axes[::-1]


def lies_within(part: Window, whole: Window) -> bool:
    """True only if each element of `part` is one of `whole`."""
    if 0 in part.sizes or 0 in whole.sizes:
        return 0 in part.sizes
    axes = _axes(whole)
    furthest = [0] * len(axes)  # the index that `part` reaches along each
    steps = zip(part.strides, (size - 1 for size in part.sizes), strict=True)
    for distance, times in [(part.offset - whole.offset, 1), *steps]:
        for n, (stride, _) in enumerate(axes if distance > 0 else ()):
            furthest[n] += times * (distance // stride)
            distance %= stride
        if distance and times:
            return False
    return all(index < size for index, (_, size) in zip(furthest, axes, strict=True))
