"""Has a package look at an input's storage offset, if an `as_strided` view counts from before it.

The code counts from the input's first element, with the example's offset built in. An input that
only such views read is moved to that offset in the caller's storage. Any other is refused.
"""

from __future__ import annotations

from typing import Any

from torch._inductor import ir
from torch.fx import Graph, Node

from .._analysis import traced
from .._analysis.literal_windows import LITERAL_OFFSET, Windows, is_literal
from .._analysis.traits import Trait, has
from .._lowering.force import expr
from .._lowering.order import guess
from ._windows import COPY, READ

_COUNTED = "strideguard_offset_counts"
_AT_OFFSET = """
#ifndef STRIDEGUARD_AT_OFFSET
#define STRIDEGUARD_AT_OFFSET
#include <stdexcept>
template <typename Handle>
static void strideguard_at_offset(Handle& tensor, int64_t wanted, const char* refusal) {
    int64_t offset, dim, *sizes, *strides;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_storage_offset(tensor, &offset));
    if (offset == wanted) return;
    if (*refusal) throw std::runtime_error(refusal);
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(tensor, &dim));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(tensor, &sizes));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(tensor, &strides));
    AtenTensorHandle moved;
    AOTI_TORCH_ERROR_CODE_CHECK(
        aoti_torch__reinterpret_tensor(tensor, dim, sizes, strides, wanted - offset, &moved));
    tensor = Handle(moved);
}
#endif
"""
_REFUSAL = (
    "has another storage offset than its example, and the program's as_strided counts from the "
    "start of its storage. Add .storage_offset() to that view's offset, or pass the whole buffer."
)


def find_inputs(graph: Graph) -> None:
    """Before Inductor's passes, which can put what was copied into an input in its place."""
    windows = Windows(graph)
    for window in windows.nodes:
        if is_literal(window, LITERAL_OFFSET):
            windows.first_arguments(window)[-1].meta[_COUNTED] = True


def _can_move(node: Node, offset: int) -> bool:
    """Unless the strides are literal too it may be copied, so it must stay within the storage."""

    def lets(user: Node) -> bool:
        if user.target in (READ, COPY):
            return is_literal(user, LITERAL_OFFSET) and (is_literal(user) or not offset)
        is_view = has(user.target, Trait.VIEW) and _can_move(user, offset)
        return is_view or has(user.target, Trait.READS_NO_ELEMENTS)

    return all(map(lets, node.users))


def check_offset(wrapper: Any, number: int, node: Node, value: ir.TensorBox) -> None:
    if not node.meta.get(_COUNTED):
        return
    offset = guess(expr(traced.value(node).storage_offset()))
    refusal = "" if _can_move(node, offset) else f"strideguard: input {number} {_REFUSAL}"
    wrapper.header.splice(_AT_OFFSET)
    wrapper.prefix.writeline(f'strideguard_at_offset({value.get_name()}, {offset}, "{refusal}");')
