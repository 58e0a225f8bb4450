"""Calls that overflow in eager. Which values then are infinite or NaN is up to the kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from ..report.report import Fault
from ..tensors.variation import Variation
from . import closeness
from .judge import Judge
from .runs import Run

_HUGE, _MASK = 2.0**40, -3.3e38  # masks hold -1e9, the least float or -inf
_GROSS = 0.25  # of the values


def is_in_gradients(run: Run) -> bool:
    """As in a step that `GradScaler` skips."""
    gradients = (tensor for (kind, _), tensor in run.values.items() if kind == "gradient")
    return not all(tensor.isfinite().all() for tensor in gradients)


def _is_junk(tensor: Tensor) -> bool:
    """Whether it looks like memory from `empty`, which pipelines pass to find their shapes."""
    if not (tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel()):
        return False
    least, most = map(float, tensor.detach().aminmax())
    return not most <= _HUGE or _MASK < least < -_HUGE


def explains(faults: list[Fault], given: list[Tensor], want: Run, judge: Judge) -> bool:
    """Whether junk in the `given` tensors reaches eager's values too. In a cache it is masked."""
    keys = [(fault.kind, str(fault.argument)) for fault in faults]
    if not (keys and want.values.keys() >= set(keys) and any(map(_is_junk, given))):
        return False
    values = {key: want.values[key] for key in keys}
    if any(kind != "mutation" and tensor.isnan().any() for (kind, _), tensor in values.items()):
        return True
    return any(
        closeness.difference(wide.to(tensor.dtype), tensor, _GROSS)
        for key, tensor in values.items()
        if (wide := judge.value(key, Variation(torch.float64))) is not None
    )
