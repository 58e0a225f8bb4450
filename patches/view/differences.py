"""A view of a size such as `last - first` raises at run time, as if that had to be 0 or 1.

To see whether the view is valid, torch puts one guess in for every data-dependent size, and asserts
what it finds. Here a difference is given a typical value, about which there is nothing to assert.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._subclasses import fake_impls

from ...base import record
from ...base.edit import Edit, Function
from ...base.examples import differences_in, example, is_unbacked
from .._infra.demo import Demo


def _hint(original: Function, value: Any) -> int | None:
    hint = original(value)
    if hint is None or hint > 1 or not is_unbacked([value]):
        return hint
    if differences_in(value.node.expr) and (typical := example([value])[0]) > 1:
        record.note_traced(
            "view.differences", "a view", "takes a difference to have a typical size"
        )
        return typical
    return hint


def install(edit: Edit) -> None:
    edit.wrap(fake_impls, "_optimization_hint_or_none", _hint)


SYMPTOM = "crash: u1 < ...u0"


def demo(device: str) -> Demo:
    def fn(bounds: Tensor) -> Tensor:
        first, last = bounds.tolist()
        torch._check(last - first >= 1)
        y = torch.arange(4 * (last - first), device=bounds.device).view(4, last - first).t()
        return y.cumsum_(0).t().view(-1)

    calls = [(torch.tensor(bounds, device=device),) for bounds in ([2, 5], [1, 7])]
    return Demo(fn, calls, config={"cpp.threads": 1})  # with more, torch 2.11 has another fault
