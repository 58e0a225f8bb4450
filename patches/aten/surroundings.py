"""`as_strided` on an input that is a slice reads garbage once the input has been updated.

The trace replaces the input by a new tensor, without its offset and the memory around its
elements. Here, if a window is cut from it, the new values are put back among the old. So it is
with the result of a `slice_scatter`, for which eager copies the slice's whole storage.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensor

from ...base.edit import Edit
from ...base.examples import example, has_unbacked
from ...base.layouts import is_slice, is_strided, may_overlap
from .._analysis.traits import Trait, has
from .._analysis.updates import base_of, replayed, set_value, steps_to, value_of
from .._hooks.fakes import FAKE, in_same_place
from .._hooks.functionalize import AFTER, BEFORE, Call
from .._hooks.op_rules import OpRule, having
from .._infra.demo import Demo, rand
from .._restride.copies import Why, marked

aten = torch.ops.aten
_MEMORY = "_strideguard_memory"


@dataclass
class _Memory:
    # The last value of the slice that had its surroundings. It is traced only if it is asked for.
    whole: Callable[[], Tensor]
    has_window: bool = False


def _as_it_is(value: Tensor) -> _Memory | None:
    return _Memory(lambda: value) if is_strided(value) and is_slice(value) else None


def _memory(tensor: FunctionalTensor) -> _Memory | None:
    base = base_of(tensor)
    if not hasattr(base, _MEMORY):
        setattr(base, _MEMORY, _as_it_is(value_of(base)))
    return getattr(base, _MEMORY)


def _among(old: Tensor, new: Tensor) -> Tensor:
    if new is old or example(new.shape) != example(old.shape):
        return new
    why = Why("aten.surroundings", aten.as_strided.default, "sees the memory around its input")
    return marked(why, aten.as_strided_scatter.default, old, new, old.shape, old.stride())


def _remember_whole(base: FunctionalTensor, memory: _Memory) -> None:
    value = value_of(base)
    memory.whole = lambda: value


def _put_back(base: FunctionalTensor, memory: _Memory) -> None:
    old, new = memory.whole(), value_of(base)
    if (whole := _among(old, new)) is not new:
        set_value(base, whole)
        _remember_whole(base, memory)


def _before(call: Call) -> None:
    cuts = has(call.op, Trait.ADDRESSES_STORAGE) and not has(call.op, Trait.WRITES)
    if cuts and isinstance(call.args[0], FunctionalTensor) and (memory := _memory(call.args[0])):
        memory.has_window = True
        _put_back(base_of(call.args[0]), memory)
    for tensor in call.updated:
        _memory(tensor)  # while it still has its surroundings


def _copied_from(source: FunctionalTensor) -> _Memory | None:
    """What lies around the result of `slice_scatter` and its kin, which copy a whole storage."""
    if not (memory := _memory(source)):
        return _as_it_is(value_of(source))
    old, new, steps = memory.whole, value_of(base_of(source)), steps_to(source)

    @functools.cache
    def whole() -> Tensor:
        return replayed(steps, _among(old(), new))

    return None if may_overlap(source) else _Memory(whole)


def _after(call: Call) -> None:
    copies = has(call.op, Trait.COPIES_STORAGE) and not has(call.op, Trait.ADDRESSES_STORAGE)
    if copies and isinstance(call.args[0], FunctionalTensor):
        setattr(call.result, _MEMORY, _copied_from(call.args[0]))
    for tensor in call.updated:
        memory = _memory(tensor)
        if memory and any(step.op is aten.as_strided.default for step in steps_to(tensor)):
            _remember_whole(base_of(tensor), memory)  # torch's own scatter keeps the surroundings
        elif memory and memory.has_window:
            _put_back(base_of(tensor), memory)


def _fake(mode: FakeTensorMode, func: Any, args: Any, kwargs: Any) -> Any:
    """torch's fake takes the number of a slice's elements for the size of its storage.

    That of the other scatters asserts that a slice of a data-dependent length is not empty.
    """
    if not is_strided(x := args[0]):
        return NotImplemented
    is_wrong = func is aten.as_strided_scatter.default or has_unbacked(x)
    return in_same_place(mode, x) if is_wrong and is_slice(x) else NotImplemented


def install(edit: Edit) -> None:
    edit.register(FAKE, OpRule(having(Trait.COPIES_STORAGE), _fake))
    edit.register(BEFORE, OpRule(having(Trait.ADDRESSES_STORAGE | Trait.WRITES), _before))
    edit.register(AFTER, OpRule(having(Trait.COPIES_STORAGE | Trait.WRITES), _after))


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        return x.mul_(2).as_strided((2, 3), (7, 1), 25) + 1

    return Demo(fn, [(rand(device, 6, 6)[:5],)])
