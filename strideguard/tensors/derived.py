"""The same values in other layouts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..base.formats import channels_last_order
from ..base.layouts import dense
from ..process.memory import need_room
from .copies import with_bits, with_marks
from .layout import Layout
from .subclasses import is_wrapper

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


def _heads(size: Size) -> Layout | None:
    """Lays it out as attention code passes it: (batch, time, heads, dim), transposed."""
    if len(size) < 3:
        return None
    *batch, heads, time, dim = range(len(size))
    return _in_order(size, (*batch, time, heads, dim)) if min(size[-3:-1]) > 1 else None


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


def _cut(size: Size, dim: int, pieces: int) -> Layout:
    """Lays it out as the second of so many pieces along a dimension."""
    room = tuple(n * pieces if d == dim else n for d, n in enumerate(size))
    stride = _in_order(size, range(len(size)), room).stride
    return Layout(size, stride, size[dim] * stride[dim])


def _half(size: Size) -> Layout | None:
    """Of a fused projection."""
    return _cut(size, len(size) - 1, 2) if math.prod(size[:-1]) > 1 else None


def _qkv(size: Size) -> Layout | None:
    """The keys of a fused projection: (..., heads, dim), with as much before and after them."""
    return _cut(size, len(size) - 2, 3) if math.prod(size[:-2]) > 1 else None


def _paged(size: Size) -> Layout | None:
    """One layer of a cache whose blocks hold two."""
    return _cut(size, 1, 2) if len(size) > 3 and size[0] > 1 else None


def _expanded(size: Size) -> Layout | None:
    """The gradient of a sum."""
    return Layout(size, (0,) * len(size)) if sum(n > 1 for n in size) > 1 else None


LAYOUTS: dict[str, Callable[[Size], Layout | None]] = {
    "contiguous": contiguous,
    "permuted": _permuted,
    "channels_last": _channels_last,
    "heads": _heads,
    "stepped": _stepped,
    "padded": _padded,
    "offset": _offset,
    "broadcast": _broadcast,
    "odd_ones": _odd_ones,
}
GIVEN = "given"
_USUAL = list(LAYOUTS)
LAYOUTS |= {"half": _half, "qkv": _qkv, "paged": _paged, "expanded": _expanded}
# From those that servers make every day, to those that few callers would.
BY_ORDINARINESS = [
    *(GIVEN, "contiguous", "half", "qkv", "paged", "heads", "padded", "offset", "channels_last"),
    *("permuted", "expanded", "odd_ones", "broadcast", "stepped"),
]
REPEATING = ("broadcast", "expanded")  # these have other values than the tensor


def choose(layouts: Any) -> list[str]:
    """Returns the names that an option selects: "all", one name, or several."""
    valid, every = [GIVEN, *LAYOUTS], [GIVEN, *_USUAL]
    names = every if layouts == "all" else [layouts] if isinstance(layouts, str) else list(layouts)
    if not names or any(name not in valid for name in names):
        raise ValueError(f"layouts={layouts!r}: choose 'all' or some of {', '.join(valid)}")
    return names


def lay(tensor: Tensor, layout: Layout) -> Tensor:
    """Returns the tensor's values in that layout, with NaN in the gaps.

    Along a broadcast dimension it has the values of the first entry. Its storage is as long as a
    dense tensor's at least, so that a kernel that ignores strides reads rubbish and not beyond.
    """
    size, stride = layout.size, layout.stride
    extent = 1 + sum(max(n - 1, 0) * s for n, s in zip(size, stride, strict=True))
    length = layout.offset + max(extent, math.prod(size))
    need_room(length * tensor.itemsize, tensor.device, f"a copy of size {size}")
    inexact = tensor.is_floating_point() or tensor.is_complex()
    memory = torch.full(
        (length,), math.nan if inexact else 0, dtype=tensor.dtype, device=tensor.device
    )
    result = memory.new_empty(0).set_(memory.untyped_storage(), layout.offset, size, stride)
    result = with_bits(result, tensor)
    first = tuple(slice(None) if s else slice(0, 1) for s in stride)
    result[first] = tensor.detach()[first]
    return result.requires_grad_(tensor.requires_grad)


def places_of(tensor: Tensor) -> Tensor:
    """Returns where each element lies in the tensor's storage."""
    places = torch.tensor(tensor.storage_offset(), device="cpu")
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        places = places[..., None] + torch.arange(size, device="cpu") * stride
    return places


def layout_for(tensor: Tensor, name: str) -> Layout | None:
    """Returns the named layout at the tensor's size, if it applies to that size."""
    return LAYOUTS[name](tuple(tensor.shape)) if name != GIVEN and tensor.numel() else None


def derive(tensor: Tensor, name: str) -> Tensor:
    """Returns the tensor in the named layout, or as it is where that layout does not apply."""
    layout = None if is_wrapper(tensor) else layout_for(tensor, name)
    if layout is None or layout == Layout.of(tensor):
        return tensor
    return with_marks(lay(tensor, layout), tensor)
