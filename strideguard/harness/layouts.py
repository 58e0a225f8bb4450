"""The same values in other layouts, and copies that keep a layout exactly."""

from __future__ import annotations

import gc
import math
import os
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from ..patches.shared.strides import channels_last_order, dense
from .report import Layout
from .trees import map_tensors, named_tensors, tensors

Size = tuple[int, ...]


def _in_order(
    size: Size, order: Iterable[int], room: Size | None = None, offset: int = 0
) -> Layout:
    extents = [max(n, 1) for n in room or size]
    return Layout(size, tuple(dense(extents, list(order))), offset)


def contiguous(size: Size) -> Layout:
    return _in_order(size, range(len(size)))


def _permuted(size: Size) -> Layout | None:
    return _in_order(size, reversed(range(len(size)))) if sum(n > 1 for n in size) > 1 else None


def _channels_last(size: Size) -> Layout | None:
    return _in_order(size, channels_last_order(len(size))) if len(size) > 2 else None


def _stepped(size: Size) -> Layout | None:
    return Layout(size, tuple(2 * s for s in contiguous(size).stride)) if size else None


def _padded(size: Size) -> Layout | None:
    return _in_order(size, range(len(size)), (*size[:-1], size[-1] + 3)) if len(size) > 1 else None


def _offset(size: Size) -> Layout:
    return _in_order(size, range(len(size)), offset=3)


def _broadcast(size: Size) -> Layout | None:
    dim = next((d for d, n in enumerate(size) if n > 1), None)
    if dim is None:
        return None
    return Layout(size, tuple(0 if d == dim else s for d, s in enumerate(contiguous(size).stride)))


def _odd_ones(size: Size) -> Layout | None:
    pairs = zip(size, contiguous(size).stride, strict=True)
    return Layout(size, tuple(7 * s + 4 if n == 1 else s for n, s in pairs)) if 1 in size else None


LAYOUTS: dict[str, Callable[[Size], Layout | None]] = {
    "contiguous": contiguous,
    "permuted": _permuted,
    "channels_last": _channels_last,
    "stepped": _stepped,
    "padded": _padded,
    "offset": _offset,
    "broadcast": _broadcast,
    "odd_ones": _odd_ones,
}
GIVEN = "given"


def choose(layouts: Any) -> list[str]:
    """The names that an option selects: "all", one name, or several."""
    valid = [GIVEN, *LAYOUTS]
    names = valid if layouts == "all" else [layouts] if isinstance(layouts, str) else list(layouts)
    if not names or any(name not in valid for name in names):
        raise ValueError(f"layouts={layouts!r}: choose 'all' or some of {', '.join(valid)}")
    return names


def obstacle(calls: list[Any], interpret: bool = False) -> str | None:
    """Why these calls cannot be checked, if so."""
    named = [
        pair
        for args, kwargs in calls
        for pair in (*named_tensors(args, "args"), *named_tensors(kwargs, "kwargs"))
    ]
    if not named:
        return "there is no tensor among the arguments"
    for name, tensor in named:
        if tensor.is_nested or tensor.layout != torch.strided:
            kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
            return f"{name} is a {kind} tensor, which has no strides"
        wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
        if tensor.is_meta or tensor.is_quantized or wrapper:
            return f"{name} is a meta, quantized or wrapper tensor, which has no plain data"
        if interpret and tensor.device.type != "cpu":
            return f"Triton's interpreter is for CPU tensors, and {name} is on {tensor.device}"
    return cannot_interpret() if interpret else None


def cannot_interpret() -> str | None:
    missing = [name for name in ("triton", "numpy") if not find_spec(name)]
    return f"interpreting needs a package that is not installed: {missing[0]}" if missing else None


def _free_bytes(device: torch.device) -> float:
    if device.type != "cpu":
        return math.inf  # the device's allocator raises by itself, where Linux would kill us
    try:
        with open("/proc/meminfo") as lines:
            return next(int(x.split()[1]) for x in lines if x.startswith("MemAvailable")) * 1024
    except (OSError, StopIteration):
        return (
            os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            if os.name == "posix"
            else math.inf
        )


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or "allocate memory" in str(
        error
    )


def release(calls: Any) -> None:
    """Free the copies of large inputs that the compiler's reference cycles still hold."""
    if sum(tensor.untyped_storage().nbytes() for tensor in tensors(calls)) > 2**24:
        gc.collect()


def lay(tensor: Tensor, layout: Layout) -> Tensor:
    """The tensor's values in that layout, with NaN in the gaps.

    Along a broadcast dimension it has the values of the first entry. Its storage is as long as a
    dense tensor's at least, so that a kernel that ignores strides reads rubbish and not beyond.
    """
    size, stride = layout.size, layout.stride
    extent = 1 + sum(max(n - 1, 0) * s for n, s in zip(size, stride, strict=True))
    length = layout.offset + max(extent, math.prod(size))
    if length * tensor.itemsize > 2**24 and 2 * length * tensor.itemsize > _free_bytes(
        tensor.device
    ):
        raise MemoryError(f"a copy of size {size} needs {length * tensor.itemsize / 2**30:.1f} GiB")
    inexact = tensor.is_floating_point() or tensor.is_complex()
    memory = torch.full(
        (length,), math.nan if inexact else 0, dtype=tensor.dtype, device=tensor.device
    )
    result = memory.new_empty(0).set_(memory.untyped_storage(), layout.offset, size, stride)
    first = tuple(slice(None) if s else slice(0, 1) for s in stride)
    result[first] = tensor.detach()[first]
    return result.requires_grad_(tensor.requires_grad)


def layout_for(tensor: Tensor, name: str) -> Layout | None:
    """The named layout at the tensor's size, if it applies to that size."""
    return LAYOUTS[name](tuple(tensor.shape)) if name != GIVEN and tensor.numel() else None


def derive(tensor: Tensor, name: str) -> Tensor:
    """The tensor in the named layout, or as it is where that layout does not apply."""
    layout = layout_for(tensor, name)
    if layout is None or layout == Layout.of(tensor):
        return tensor
    return _with_marks(lay(tensor, layout), tensor)


def _with_marks(copy: Tensor, tensor: Tensor) -> Tensor:
    """Carry over what `mark_dynamic` and its kin have written on a tensor."""
    marks = {
        k: v
        for k, v in vars(tensor).items()
        if k.startswith(("_dynamo", "_has_dynamo", "_specialize"))
    }
    vars(copy).update({k: v.copy() if hasattr(v, "copy") else v for k, v in marks.items()})
    return copy


def _over(storage: Any, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    empty = torch.empty(0, dtype=dtype or like.dtype, device=like.device)
    copy = empty.set_(storage, like.storage_offset(), like.shape, like.stride())
    return copy.conj() if like.is_conj() else copy._neg_view() if like.is_neg() else copy


class _NoLeaf(torch.autograd.Function):
    """A copy with the same layout that may be changed in place, as the original may."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        return _over(leaf.untyped_storage().clone(), leaf)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class Copier:
    """Copies tensors with their strides, offsets, and the memory that they share."""

    def __init__(self, widen: bool = False) -> None:
        self.widen = widen  # to float64
        self.leaves: dict[int, Tensor] = {}  # by the id of the copy
        self._storages: dict[tuple[int, Any], Any] = {}
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._copies:
            self._copies[id(tensor)] = tensor, _with_marks(self._copy(tensor), tensor)
        return self._copies[id(tensor)][1]

    def _copy(self, tensor: Tensor) -> Tensor:
        dtype = torch.float64 if self.widen and tensor.is_floating_point() else tensor.dtype
        storage = tensor.untyped_storage()
        key = (storage._cdata, tensor.dtype if self.widen else None)
        if key not in self._storages:
            whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage)
            same = dtype == tensor.dtype
            self._storages[key] = storage.clone() if same else whole.to(dtype).untyped_storage()
        leaf = copy = _over(self._storages[key], tensor, dtype)
        if isinstance(tensor, torch.nn.Parameter):
            leaf = copy = torch.nn.Parameter(copy, tensor.requires_grad)
        if tensor.requires_grad:
            leaf.requires_grad_()
            if not tensor.is_leaf:
                with torch.enable_grad():
                    copy = _NoLeaf.apply(leaf)
            self.leaves[id(copy)] = leaf
        return copy


def copied(tree: Any) -> Any:
    return map_tensors(Copier(), tree)
