"""Whether two runs have made the same collectives in the same order, though one is wrong."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from ..tensors.trees import tensors
from .effects import Entry, Tape

_MOST_ELEMENTS = 2**14  # of each argument
_MARGIN = 0.05  # of a cosine: chance gives about 0.01 among so many elements
_ROUNDING = 1e-9


def _sample(entry: Entry) -> Tensor:
    flat = torch.cat([t.flatten() for t in tensors(next(iter(entry.named.values())))])
    return flat[:: len(flat) // _MOST_ELEMENTS or 1].double().nan_to_num(0, 0, 0)


def _cosine(one: Tensor, other: Tensor) -> float:
    return float(torch.cosine_similarity(one, other, dim=0, eps=1e-300))


def is_same_order(one: Tape, other: Tape) -> bool:
    """Calls with the same sizes are told apart by their values: no two may fit better swapped."""
    ours, theirs = one.effects, other.effects
    if one.broken or other.broken or len(ours) != len(theirs):
        return False
    if not all(b.fits(a.op, a.named) for a, b in zip(ours, theirs, strict=True)):
        return False
    a, b = (list(map(_sample, entries)) for entries in (ours, theirs))
    for i, j in itertools.combinations(range(len(ours)), 2):
        if theirs[j].fits(ours[i].op, ours[i].named) and not torch.equal(a[i], a[j]):
            kept = _cosine(a[i], b[i]) + _cosine(a[j], b[j])
            swapped = _cosine(a[i], b[j]) + _cosine(a[j], b[i])
            if kept <= swapped + _MARGIN * (1 - _cosine(a[i], a[j])) + _ROUNDING:
                return False
    return True
