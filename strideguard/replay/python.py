"""Runs a compiled function's Python after a call, without touching the program's memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ..base.layouts import is_strided
from ..base.operators import named_arguments, written_arguments
from ..process import ranks
from ..process.dynamo_state import really_eager
from ..process.errors import Unchecked
from ..tensors.storage import storage_id
from .collectives import no_collectives
from .eager_errors import failing_in_eager
from .effects import is_effectful
from .graph import Reference
from .observer import Observer

_STATISTICS = {"running_mean", "running_var"}  # a norm updates them, and its schema does not say so


class _Substituted(TorchFunctionMode):
    def __init__(self, copies: dict[int, Tensor]) -> None:
        super().__init__()
        self._copies = copies

    def _copy_of(self, tensor: Tensor) -> Tensor:
        return self._copies.get(id(tensor), tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is not Tensor.grad:
            args, kwargs = tree_map_only(Tensor, self._copy_of, (args, kwargs))
        return func(*args, **kwargs or {})


def _storages(tree: Any) -> set[int]:
    return {storage_id(leaf) for leaf in tree_leaves(tree) if is_strided(leaf)}


class _Fence:
    """Stops an op that would write to the program's memory, or read what the call has changed."""

    def __init__(self, own: set[int], changed: set[int]) -> None:
        self._own, self._changed = own, changed

    def __call__(self, op: Any, args: Any, kwargs: Any) -> Any:
        given, named = _storages((args, kwargs)), named_arguments(op, args, kwargs)
        is_training = named.get("training", named.get("use_input_stats"))
        written = written_arguments(op) | (_STATISTICS if is_training else set())
        targets = _storages([named.get(name) for name in written])
        has_a_generator = any(isinstance(value, torch.Generator) for value in named.values())
        if is_effectful(op) or has_a_generator or given & self._changed or targets - self._own:
            raise Unchecked(f"{op} would reach the program's own state")
        result = op(*args, **kwargs)
        is_new = op is torch.ops.aten.lift_fresh.default
        self._own |= _storages(result) - (set() if is_new else given)
        return result


def run_aside(
    python: Callable[[], Any], reference: Reference, inputs: Sequence[Any]
) -> tuple[Any, dict[str, Tensor]]:
    """Returns its result, and by name the copies that it had in place of inputs that it may write.

    `inputs` are the graph's, as the real call has left them.
    """
    real, written = reference.named(inputs), reference.copies_to_write(inputs)
    copies = {id(real[name]): copy for name, copy in written.items()}
    changed = {storage_id(tensor) for tensor, _ in reference.changed(inputs)}
    with (
        reference.rewound(),
        reference.as_then(),
        really_eager(),
        no_collectives() if ranks.has_peers() else nullcontext(),
        Observer(_Fence(_storages(written), changed)),
        _Substituted(copies),
        failing_in_eager(),
    ):
        result = python()
    return result, written
