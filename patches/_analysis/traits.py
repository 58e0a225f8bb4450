"""What each built-in op does with the layout of its arguments."""

from __future__ import annotations

import enum
from typing import Any

import torch
from torch._ops import OpOverload

from ...base.operators import per_op

aten = torch.ops.aten


class Trait(enum.Flag):
    NONE = 0
    # These three observe strides or offsets.
    ADDRESSES_STORAGE = enum.auto()  # it counts in the storage of its first argument
    REPORTS_LAYOUT = enum.auto()  # its result says or takes over how its argument lies
    NEEDS_UNIT_STRIDE = enum.auto()  # it raises unless the last dimension is innermost
    READS_NO_ELEMENTS = enum.auto()
    IGNORES_LAYOUT = enum.auto()  # its result is the same, and lies alike, for any strides
    KEEPS_LAYOUT = enum.auto()  # its result is a new value of its first argument
    COPIES_STORAGE = enum.auto()  # its result has all that lies around its first argument, too
    VIEW = enum.auto()
    MAY_OVERLAP = enum.auto()  # a view that can show an element twice, with no stride of 0
    CONVERTS = enum.auto()  # a view that shows the same bytes as other values
    MAYBE_VIEW = enum.auto()  # a view or a copy, by the strides of its argument
    WRITES = enum.auto()
    # A kernel that users do not call themselves may count on a `.contiguous()` that left no node.
    MAY_ASSUME_LAYOUT = enum.auto()


OBSERVES_STRIDES = Trait.ADDRESSES_STORAGE | Trait.REPORTS_LAYOUT | Trait.NEEDS_UNIT_STRIDE

# By the name of an op, or of one overload. VIEW and WRITES come from the schema.
_TABLE = {
    "as_strided": Trait.ADDRESSES_STORAGE | Trait.MAY_OVERLAP,
    "as_strided_": Trait.ADDRESSES_STORAGE,
    "as_strided_copy": Trait.ADDRESSES_STORAGE,
    "as_strided_scatter": Trait.ADDRESSES_STORAGE | Trait.KEEPS_LAYOUT | Trait.COPIES_STORAGE,
    "resize": Trait.ADDRESSES_STORAGE,
    "resize_": Trait.ADDRESSES_STORAGE,
    "resize_as": Trait.ADDRESSES_STORAGE,
    "resize_as_": Trait.ADDRESSES_STORAGE,
    "set": Trait.REPORTS_LAYOUT,
    "set_": Trait.REPORTS_LAYOUT,
    "is_contiguous": Trait.REPORTS_LAYOUT | Trait.READS_NO_ELEMENTS,
    "is_non_overlapping_and_dense": Trait.REPORTS_LAYOUT | Trait.READS_NO_ELEMENTS,
    "is_set_to": Trait.REPORTS_LAYOUT | Trait.READS_NO_ELEMENTS,
    "is_strides_like_format": Trait.REPORTS_LAYOUT | Trait.READS_NO_ELEMENTS,
    "sym_is_contiguous": Trait.REPORTS_LAYOUT | Trait.READS_NO_ELEMENTS,
    "sym_storage_offset": Trait.REPORTS_LAYOUT | Trait.READS_NO_ELEMENTS,
    "sym_stride": Trait.REPORTS_LAYOUT | Trait.READS_NO_ELEMENTS,
    "sym_numel": Trait.IGNORES_LAYOUT | Trait.READS_NO_ELEMENTS,
    "sym_size": Trait.IGNORES_LAYOUT | Trait.READS_NO_ELEMENTS,
    "view.dtype": Trait.NEEDS_UNIT_STRIDE | Trait.CONVERTS,
    "view_as_complex": Trait.NEEDS_UNIT_STRIDE | Trait.CONVERTS,
    "view_as_real": Trait.CONVERTS,
    "_conj": Trait.CONVERTS,
    "_neg_view": Trait.CONVERTS,
    "unfold": Trait.MAY_OVERLAP,
    "_unsafe_view": Trait.VIEW,
    "contiguous": Trait.MAYBE_VIEW,
    "flatten": Trait.MAYBE_VIEW,
    "ravel": Trait.MAYBE_VIEW,
    "reshape": Trait.MAYBE_VIEW,
    "reshape_as": Trait.MAYBE_VIEW,
    "copy": Trait.KEEPS_LAYOUT,
    "diagonal_scatter": Trait.KEEPS_LAYOUT | Trait.COPIES_STORAGE,
    "select_scatter": Trait.KEEPS_LAYOUT | Trait.COPIES_STORAGE,
    "slice_scatter": Trait.KEEPS_LAYOUT | Trait.COPIES_STORAGE,
    "_local_scalar_dense": Trait.IGNORES_LAYOUT,
    "addmm": Trait.IGNORES_LAYOUT,
    "baddbmm": Trait.IGNORES_LAYOUT,
    "bmm": Trait.IGNORES_LAYOUT,
    "linear": Trait.IGNORES_LAYOUT,
    "matmul": Trait.IGNORES_LAYOUT,
    "mm": Trait.IGNORES_LAYOUT,
}
# How the names of private kernels start, and of those among them that take any layout.
_PRIVATE = ("_", "native_", "cudnn_", "miopen_", "mkldnn_")
_TAKE_ANY = (
    "_softmax",
    "_log_softmax",
    "_to_copy",
    "_unsafe_",
    "_foreach_",
    "_assert_async",
    "native_layer_norm",
    "native_batch_norm",
    "_native_batch_norm",
    "_upsample_",
    "_adaptive_avg_pool",
    "_prelu_kernel",
    "_fused_rms_norm",
    "_low_memory_max_pool",
)


@per_op
def _traits(op: OpOverload) -> int:
    """As bits, since each traced op is asked about often, and flags are slow to combine."""
    name, found = op.__name__, Trait.NONE
    if op.namespace == "aten":
        found = _TABLE.get(name) or _TABLE.get(name.partition(".")[0], found)
    if op.is_view:
        found |= Trait.VIEW
    if op._schema.is_mutable:
        found |= Trait.WRITES
    if name.startswith(_PRIVATE) and not name.startswith(_TAKE_ANY):
        found |= Trait.MAY_ASSUME_LAYOUT
    return found.value


def has(op: Any, traits: Trait) -> bool:
    """Whether it is an operator with any of these traits."""
    return isinstance(op, OpOverload) and bool(_traits(op) & traits._value_)


def named_has(name: str, traits: Trait) -> bool:
    """The same for a method or a function of torch's, as far as the table has it."""
    return name in _TABLE and bool(_TABLE[name]._value_ & traits._value_)
