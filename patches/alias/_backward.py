"""What autograd has saved for the backward of some tensors."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

from torch import Tensor

from ...base.layouts import is_strided


@functools.cache
def _slots(kind: Hashable) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_by(step: Any) -> Iterator[Any]:
    """Its SavedTensors that hold a tensor themselves, and not through a hook."""
    for name in _slots(step.__class__):
        try:
            found = getattr(step, name)
        except RuntimeError:  # an earlier graph's step, whose backward has freed them
            return
        for saved in found if isinstance(found, tuple) else [found]:
            if saved.unpack_hook is None and is_strided(saved.data):
                yield saved


def steps_behind(tensors: Iterable[Tensor]) -> list[Any]:
    steps = [x.grad_fn for x in tensors if x.grad_fn is not None]
    seen = set(steps)
    for step in steps:
        fresh = {before for before, _ in step.next_functions if before is not None} - seen
        seen |= fresh
        steps += fresh
    return steps
