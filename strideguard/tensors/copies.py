"""Copies that keep a tensor's layout exactly."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..base.borrowed import joined
from ..process.errors import Unchecked
from .storage import storage_id
from .subclasses import is_wrapper, map_parts, parts
from .trees import map_tensors
from .variation import PLAIN, Variation

HOST = "_strideguard_is_on_the_host"


def is_hosts(tensor: Tensor) -> bool:
    """Whether it is one of the tensors that do not pass for a GPU's under emulated CUDA."""
    return not torch.compiler.is_compiling() and HOST in vars(tensor)


def with_marks(copy: Tensor, tensor: Tensor) -> Tensor:
    """Carry over what `mark_dynamic` and its kin have written on a tensor."""
    marks = {
        k: v
        for k, v in vars(tensor).items()
        if k.startswith(("_dynamo", "_has_dynamo", "_specialize", HOST))
    }
    vars(copy).update({k: v.copy() if hasattr(v, "copy") else v for k, v in marks.items()})
    return copy


def attributes_of(tensor: Tensor) -> dict[str, Any]:
    """Returns what a program has attached to it, which copies lack: a `scale`, or its `grad`."""
    public = {name: value for name, value in vars(tensor).items() if not name.startswith("_")}
    return public | ({"grad": tensor.grad} if tensor.is_leaf and tensor.grad is not None else {})


def with_bits(copy: Tensor, like: Tensor) -> Tensor:
    """Returns it as a lazily conjugated or negated view, if `like` is one."""
    return copy.conj() if like.is_conj() else copy._neg_view() if like.is_neg() else copy


def _over(storage: Any, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    empty = torch.empty(0, dtype=dtype or like.dtype, device=like.device)
    copy = empty.set_(storage, like.storage_offset(), like.shape, like.stride())
    return with_bits(copy, like)


def _is_plain_view(tensor: Tensor) -> bool:
    base = tensor._base
    if type(base) is not Tensor or base.dtype != tensor.dtype or type(tensor) is not Tensor:
        return False
    together = storage_id(base) == storage_id(tensor)
    return together and not any(
        t.requires_grad or t.is_conj() or t.is_neg() for t in (tensor, base)
    )


def _spanned(group: list[torch.UntypedStorage]) -> dict[int, tuple[Any, int]]:
    places = [(storage, storage.data_ptr() - group[0].data_ptr()) for storage in group]
    size = max(start + storage.nbytes() for storage, start in places)
    span = torch.UntypedStorage(size, device=group[0].device)
    for storage, start in places:
        span[start : start + storage.nbytes()].copy_(storage)
    return {storage._cdata: (span, start) for storage, start in places}


class NoLeaf(torch.autograd.Function):
    """The same memory, as a tensor that may be changed in place, as the original may."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return map_parts(lambda part: _over(part.untyped_storage(), part), leaf)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class Copier:
    """Copies tensors with their strides, offsets, and the memory that they share."""

    def __init__(self, vary: Variation = PLAIN, lent: Collection[int] = ()) -> None:
        """Copies no storage whose id is `lent`, unless it is varied."""
        self.vary, self._lent = vary, lent
        self.leaves: dict[int, Tensor] = {}  # by the id of the copy
        self._storages: dict[tuple[int, Any], Any] = {}
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        # For a storage that overlaps others: one that spans them all, and where it starts in that.
        self._spans: dict[int, tuple[Any, int]] = {}

    def expecting(self, tree: Any) -> Copier:
        """Has the copies of these tensors overlap even if they do so through several storages."""
        for group in joined({part.untyped_storage() for part in parts(tree)}):
            if any(storage._cdata not in self._lent for storage in group):
                self._spans |= _spanned(group)
        return self

    def __call__(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = tensor, with_marks(self._copy(tensor), tensor)
        return self._copies[id(tensor)][1]

    def _plain(self, tensor: Tensor, vary: Variation) -> Tensor:
        dtype, own = vary.dtype_for(tensor.dtype), tensor.untyped_storage()
        storage, start = self._spans.get(own._cdata, (own, 0))
        is_perturbed = vary.perturb and tensor.is_floating_point() and tensor.itemsize > 1
        same = dtype == tensor.dtype and not is_perturbed
        key = (storage._cdata, None if same else tensor.dtype)
        if key not in self._storages and same:
            self._storages[key] = storage if storage._cdata in self._lent else storage.clone()
        elif key not in self._storages:
            whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage)
            self._storages[key] = vary.perturbed(whole.to(dtype)).untyped_storage()
        if storage is not own:
            growth = dtype.itemsize // tensor.itemsize
            piece = self._storages[key][start * growth : (start + own.nbytes()) * growth]
            return _over(self._storages.setdefault((own._cdata, key[1]), piece), tensor, dtype)
        return _over(self._storages[key], tensor, dtype)

    def _wrapper(self, tensor: Tensor) -> Tensor:
        """Copies the parts. Those in float8 are codes, which no variation reaches."""
        copy = map_parts(lambda t: self._plain(t, self.vary if t.itemsize > 1 else PLAIN), tensor)
        if copy.dtype != self.vary.dtype_for(tensor.dtype):
            raise Unchecked(f"a {type(tensor).__name__} keeps its dtype")
        return copy

    def _copy(self, tensor: Tensor) -> Tensor:
        if _is_plain_view(tensor):  # the compiler treats views of one base in a way of its own
            place = tensor.shape, tensor.stride(), tensor.storage_offset()
            return self(tensor._base).as_strided(*place)  # type: ignore[arg-type]
        leaf = copy = (
            self._wrapper(tensor) if is_wrapper(tensor) else self._plain(tensor, self.vary)
        )
        if isinstance(tensor, torch.nn.Parameter):
            leaf = copy = torch.nn.Parameter(copy, tensor.requires_grad)
        if tensor.requires_grad:
            leaf.requires_grad_()
            if not tensor.is_leaf:
                with torch.enable_grad():
                    copy = NoLeaf.apply(leaf)
            self.leaves[id(copy)] = leaf
        return copy


def copied(tree: Any) -> Any:
    return map_tensors(Copier().expecting(tree), tree)
