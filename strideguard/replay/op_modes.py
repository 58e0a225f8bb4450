"""Changes what happens inside an op's kernel, to learn why its result differs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ..base.operators import is_custom, named_arguments, written_arguments
from ..tensors.derived import derive
from ..tensors.trees import tensors
from ..tensors.uninitialized import Uninitialized


class _Inside(TorchDispatchMode):
    """Unlike other modes, it stays on while a custom op's kernel runs."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(func, args, kwargs or {})

    def call(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not (is_custom(op) and (given := tensors((args, kwargs)))):
            return op(*args, **kwargs)
        device = max((t.device.type for t in given), key=lambda name: name != "cpu")
        backend = getattr(torch.DispatchKey, torch._C._dispatch_key_for_device(device))
        with self:
            return op.redispatch(torch.DispatchKeySet(backend), *args, **kwargs)


class OtherNumbers(_Inside):
    """The default generator stands in for the op's own, so that a seed changes its numbers."""

    def call(self, op: Any, args: Any, kwargs: Any) -> Any:
        if not is_custom(op):
            args, kwargs = tree_map_only(torch.Generator, lambda _: None, (args, kwargs))
        return super().call(op, args, kwargs)


class Filled(_Inside):
    """What it takes with `empty` holds known values, in one of `Uninitialized`'s two ways."""

    def __init__(self, way: int) -> None:
        super().__init__()
        self._memory = Uninitialized(way)

    def call(self, op: Any, args: Any, kwargs: Any) -> Any:
        call = super().call if is_custom(op) else self._memory.call
        return call(op, args, kwargs)


class Listed(_Inside):
    """Only keeps the names of torch's own ops that it calls."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def call(self, op: Any, args: Any, kwargs: Any) -> Any:
        self.names.update(() if is_custom(op) else [op._schema.name])
        return super().call(op, args, kwargs)


class Shielded(_Inside):
    """The other custom ops that it calls are given contiguous copies."""

    def __init__(self, outer: Any) -> None:
        super().__init__()
        self.outer = outer
        self.spared: list[str] = []

    def call(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is self.outer or not is_custom(op):
            return super().call(op, args, kwargs)
        given = named_arguments(op, args, kwargs)
        plain = tree_map_only(Tensor, lambda t: derive(t.detach(), "contiguous"), given)
        if any(a.data_ptr() != b.data_ptr() for a, b in _pairs(given, plain)):
            self.spared.append(str(op))
        result = op(**plain)
        for name in written_arguments(op) & given.keys():
            for original, copy in _pairs(given[name], plain[name]):
                original.copy_(copy)
        return result


def _pairs(a: Any, b: Any) -> list[tuple[Tensor, Tensor]]:
    return list(zip(tensors(a), tensors(b), strict=True))
