"""If export is given one tensor for two inputs, the program reads only one of them, at every call.

The tracer knows inputs by their objects. Here each gets its own, as does one that is also the
module's parameter or buffer.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.export import _trace
from torch.utils._pytree import tree_flatten, tree_unflatten

from ...base import record
from ...base.edit import Edit, Function


def _another(x: Tensor) -> Tensor:
    """In the same memory, and with the marks of `mark_dynamic`."""
    other = x.detach().requires_grad_(x.requires_grad)
    other = torch.nn.Parameter(other, x.requires_grad) if type(x) is torch.nn.Parameter else other
    vars(other).update(vars(x) | vars(other))
    return other


def _process(original: Function, mod: Any, *args: Any, **kwargs: Any) -> Any:
    """By now, dynamic shapes that were given by tensor have been put in the inputs' places."""
    positional, named, *rest = processed = original(mod, *args, **kwargs)
    leaves, spec = tree_flatten((positional, named))
    seen, is_repeated = {*map(id, itertools.chain(mod.parameters(), mod.buffers()))}, False
    for n, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and id(leaf) in seen:
            leaves[n], is_repeated = _another(leaf), True
        seen.add(id(leaf))
    if not is_repeated:
        return processed
    record.note(
        "view.exported_inputs", "the examples", "are told apart, though they are one tensor"
    )
    return *tree_unflatten(leaves, spec), *rest


def install(edit: Edit) -> None:
    edit.wrap(_trace, "_process_export_inputs", _process)
