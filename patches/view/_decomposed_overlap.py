"""A decomposed program makes its updates last, so it reads old values from an overlapping input.

Its module refuses such a call, if the program read that input after the update.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.export import _unlift
from torch.export._tree_utils import reorder_kwargs
from torch.utils._pytree import tree_leaves

from ...base.edit import Edit, Function
from ...base.layouts import is_strided, window_of
from ...base.overlap import Window, meeting
from ._update_times import marked_in


def _is_in_memory(x: Any) -> bool:
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and is_strided(x)
    return is_plain and torch._C._has_storage(x) and not x.is_meta


def _window(x: Tensor) -> Window:
    return window_of(x)._replace(offset=x.data_ptr())


class _Refusal:
    def __init__(self, times: list[tuple[list[int], list[int]]]) -> None:
        self.times = times  # for each input, those of its uses and of its updates

    def is_late(self, updated: int, other: int) -> bool:
        updates, uses = self.times[updated][1], self.times[other][0]
        return bool(updated != other and updates and uses) and max(uses) > min(updates)

    def __call__(self, module: Any, args: Any, kwargs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        given = tree_leaves((args, reorder_kwargs(kwargs, module._in_spec)))
        places = [n for n, x in enumerate(given[: len(self.times)]) if _is_in_memory(x)]
        for pair in meeting([_window(given[n]) for n in places]):
            for updated, other in (pair, pair[::-1]):
                if self.is_late(places[updated], places[other]):
                    raise RuntimeError(
                        f"strideguard: the program updates input {places[updated]} while it still "
                        f"needs input {places[other]}, and the two share memory. Pass one buffer "
                        "and slice it in the program, or do not decompose it."
                    )


def _unlifted(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    module = original(*args, **kwargs)
    refusal = _Refusal([(each.uses, each.updates) for each in marked_in(module.graph).values()])
    numbers = range(len(refusal.times))
    if any(refusal.is_late(updated, other) for updated in numbers for other in numbers):
        module.register_forward_pre_hook(refusal, with_kwargs=True)
    return module


def install(edit: Edit) -> None:
    edit.wrap(_unlift, "_unlift_exported_program_lifted_states", _unlifted)
