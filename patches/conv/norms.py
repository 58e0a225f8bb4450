"""Instance, batch and group norm fail to trace on a data-dependent length.

`torch.nn.functional` asks in Python whether there is just one value to normalise, to raise an
error. Here that is asserted when the program runs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...base import record
from ...base.edit import Edit, Function
from ...base.examples import is_unbacked
from .._infra.demo import Demo, masks, rand


def _more_than_one(first: int, original: Function, size: Sequence[Any]) -> None:
    if torch.SymInt not in map(type, size):
        return original(size)
    count = math.prod([*size[:first], *size[2:]])
    if not is_unbacked([count]):
        return original(size)
    torch._check(count != 1)
    record.note_traced("conv.norms", "a norm", "checks at run time that it has several values")


def install(edit: Edit) -> None:
    edit.wrap(functional, "_verify_batch_size", partial(_more_than_one, 1))
    edit.wrap(functional, "_verify_spatial_size", partial(_more_than_one, 0))


SYMPTOM = "crash: Could not guard on data-dependent expression"


def demo(device: str) -> Demo:
    def fn(x: Tensor, keep: Tensor) -> Tensor:
        return functional.instance_norm(x[..., keep])

    return Demo(fn, [(rand(device, 2, 4, 8), keep) for keep in masks(device, 8, 5, 3)])
