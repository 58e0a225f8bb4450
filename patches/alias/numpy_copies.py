"""NumPy's `flatten` and `astype` return a copy, and when they are traced, the array itself.

So a write to either changes both. Here they copy. Inductor drops a copy that no write can show.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch._numpy import ndarray

from ...base import record
from ...base.edit import Edit, Function
from .._infra.demo import Demo, rand


def _copying(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(self, *args, **kwargs)
    if result.tensor.dtype != self.tensor.dtype:
        return result
    record.note_traced("alias.numpy_copies", original, "returns a copy, as in NumPy")
    return ndarray(result.tensor.clone())


def install(edit: Edit) -> None:
    for name in ("flatten", "astype"):
        edit.wrap(ndarray, name, _copying)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        y = x + 1
        y.numpy().flatten()[1] = 0
        return y * x

    return Demo(fn, [(rand("cpu", 3, 4),)])
