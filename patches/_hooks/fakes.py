"""Lets rules see each op on fake tensors above torch's cache, and keeps corrected fakes out of it.

So each compile's record has the correction.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch._subclasses import fake_tensor

from ...base import record
from ...base.edit import Edit, Function
from ...base.examples import example
from ...base.layouts import storage_length
from .._analysis.traits import Trait, has
from .op_rules import OpRules


def corrected(fake: Tensor, patch: str, op: object, what: str) -> Tensor:
    record.note_traced(patch, op, what)
    vars(fake)["strideguard_corrected"] = True
    return fake


def in_same_place(mode: Any, x: Tensor) -> Tensor:
    """A new fake that lies in its storage as `x` does. torch's cache would forget the offset."""
    with mode:
        memory = x.new_empty([storage_length(x)])
        return memory.as_strided(x.shape, x.stride(), x.storage_offset()).detach()


def _make_cache_entry(
    original: Function,
    self: Any,
    state: Any,
    key: Any,
    func: Any,
    args: Any,
    kwargs: Any,
    output: Any,
) -> Any:
    results = output if isinstance(output, (tuple, list)) else [output]
    if any(hasattr(each, "strideguard_corrected") for each in results):
        raise fake_tensor._BypassDispatchCache("corrected by strideguard")
    if has(func, Trait.KEEPS_LAYOUT) and example([output.storage_offset()]) != [0]:
        raise fake_tensor._BypassDispatchCache("it would forget the storage offset")
    return original(self, state, key, func, args, kwargs, output)


def need_correcting(edit: Edit) -> None:
    edit.need(fake_tensor, "_BypassDispatchCache")
    edit.wrap(fake_tensor.FakeTensorMode, "_make_cache_entry", _make_cache_entry)


def _dispatch(
    original: Function, self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    for rule in FAKE.for_op(func):
        if (result := rule(self, func, args, kwargs or {})) is not NotImplemented:
            return result
    return original(self, func, types, args, kwargs or {})


# A rule is given the mode, the op and its arguments, and returns the result or NotImplemented.
FAKE = OpRules(lambda edit: edit.wrap(fake_tensor.FakeTensorMode, "dispatch", _dispatch))
