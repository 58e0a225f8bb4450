"""The rule for indexing with tensors, whose result follows the indices as well as the source."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ...base.examples import example
from ...base.layouts import as_reshaped, dense
from ._iterator import broadcast, iteration_order
from ._layouts import Call

_MASKS = (torch.bool, torch.uint8)


def indexed(call: Call, result: Tensor) -> Sequence[int] | None:
    """TensorIterator is given the source, with strides of 0 where it is indexed, and each index."""
    picked: list[int] = []
    dim = 0
    for index in call.named["indices"]:
        span = index.dim() if index is not None and index.dtype in _MASKS else 1
        picked += range(dim, dim + span) if index is not None else ()
        dim += span
    sizes, strides = example(result.shape), example(call.tensors[0].stride())
    kept = [stride for d, stride in enumerate(strides) if d not in picked]
    adjacent = bool(picked) and picked[-1] - picked[0] < len(picked)
    start, rank = picked[0] if adjacent else 0, len(sizes) - len(kept)
    operands = [(sizes, [*kept[:start], *[0] * rank, *kept[start:]])]
    picks, after = sizes[start : start + rank], len(kept) - start
    shape = [1] * start + picks + [1] * after
    for index in call.tensors[1:]:
        is_mask = index.dtype in _MASKS
        own = (picks[-1:], [1]) if is_mask else (example(index.shape), example(index.stride()))
        if len(own[0]) > rank:  # the meta has the wrong sizes if the last index has no dimension
            return None
        steps = broadcast(own, picks)
        padded = [0] * start + steps + [0] * after
        operands.append((shape, as_reshaped(shape, padded, steps[-1] if steps else 1)))
    if call.device == "cuda" and len({tuple(strides) for _, strides in operands[1:]}) > 1:
        operands[1:] = [(shape, dense(shape, range(len(shape))))]  # it wants them all alike
    return iteration_order(sizes, operands)
