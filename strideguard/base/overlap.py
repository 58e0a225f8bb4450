"""Whether two strided windows on one storage have an element in common, or one holds the other."""

from __future__ import annotations

import collections
import functools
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
