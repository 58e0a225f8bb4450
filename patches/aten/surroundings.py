"""`as_strided` on an input that is a slice reads garbage once the input has been updated.

The trace replaces the input by a new tensor, without its offset and the memory around its
elements. Here, if a window is cut from it, the new values are put back among the old.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor

from ...base.edit import Edit
from ...base.examples import example
from ...base.layouts import is_slice, is_strided
from .._analysis.updates import base_of, set_value, steps_to, value_of
from .._hooks.fakes import FAKE, in_same_place
from .._hooks.functionalize import AFTER, BEFORE, Call
from .._infra.demo import Demo, rand
from .._restride.copies import Why, marked

aten = torch.ops.aten
_MEMORY = "_strideguard_memory"


@dataclass
class _Memory:
    whole: torch.Tensor  # the last value of the slice that had its surroundings
    has_window: bool = False


def _memory(tensor: FunctionalTensor) -> _Memory | None:
    base = base_of(tensor)
    if not hasattr(base, _MEMORY):
        value = value_of(base)
        setattr(base, _MEMORY, _Memory(value) if is_strided(value) and is_slice(value) else None)
    return getattr(base, _MEMORY)


def _put_back(base: FunctionalTensor, memory: _Memory) -> None:
    old, new = memory.whole, value_of(base)
    if new is not old and example(new.shape) == example(old.shape):
        why = Why("aten.surroundings", aten.as_strided.default, "sees the memory around its input")
        scatter = aten.as_strided_scatter.default
        set_value(base, marked(why, scatter, old, new, old.shape, old.stride()))
        memory.whole = value_of(base)


def _before(call: Call) -> None:
    cuts = call.op is aten.as_strided.default and isinstance(call.args[0], FunctionalTensor)
    if cuts and (memory := _memory(call.args[0])):
        memory.has_window = True
        _put_back(base_of(call.args[0]), memory)
    for tensor in call.updated:
        _memory(tensor)  # while it still has its surroundings


def _after(call: Call) -> None:
    for tensor in call.updated:
        memory = _memory(tensor)
        if memory and any(step.op is aten.as_strided.default for step in steps_to(tensor)):
            memory.whole = value_of(base_of(tensor))  # torch's own scatter keeps the surroundings
        elif memory and memory.has_window:
            _put_back(base_of(tensor), memory)


def _fake(mode: FakeTensorMode, func: Any, args: Any, kwargs: Any) -> Any:
    """torch's fake takes the number of a slice's elements for the size of its storage."""
    if func is not aten.as_strided_scatter.default or not is_slice(x := args[0]):
        return NotImplemented
    return in_same_place(mode, x)


def install(edit: Edit) -> None:
    edit.register(FAKE, _fake)
    edit.register(BEFORE, _before)
    edit.register(AFTER, _after)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        return x.mul_(2).as_strided((2, 3), (7, 1), 25) + 1

    return Demo(fn, [(rand(device, 6, 6)[:5],)])
