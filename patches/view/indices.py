"""`argmax`, `argmin` and the indices of a max pool count in memory order.

The index of a reduction over several dimensions is the count of its loops, which Inductor puts in
the order of the input's strides. Here those loops keep the order of the dimensions.
"""

from __future__ import annotations

import threading
from typing import Any

from torch import Tensor
from torch._inductor import ir
from torch._inductor.codegen.cpp import TilingSelect
from torch._inductor.codegen.cpp_utils import _get_loop_body
from torch._inductor.virtualized import V

from ...base import record
from ...base.edit import Edit, Function
from .._infra.demo import Demo, rand


class _Thread(threading.local):
    buffer: Any = None  # whose reduction loops are to keep their order


_thread = _Thread()


def _is_counted(body: Any) -> bool:
    """Whether it has such an index. For some layouts torch computes it beside the value."""
    nodes = (node for node in body.root_block.graph.nodes if node.target == "reduction")
    return any("arg" in n.args[-2] and not isinstance(n.args[-1], tuple) for n in nodes)


def _counts_its_loops(buffer: ir.ComputedBuffer) -> bool:
    several = "arg" in (buffer.get_reduction_type() or "") and len(buffer.get_reduction_size()) > 1
    return several and _is_counted(buffer.get_default_sizes_body()[1])


def _simplify_and_reorder(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    before, _thread.buffer = _thread.buffer, self if _counts_its_loops(self) else None
    try:
        return original(self, *args, **kwargs)
    finally:
        _thread.buffer = before


def _reorder(
    original: Function, index_vars: Any, support_vars: Any, sizes: Any, *args: Any, **kwargs: Any
) -> Any:
    found, buffer = original(index_vars, support_vars, sizes, *args, **kwargs), _thread.buffer
    plain = list(range(len(sizes)))
    # The loops of a reduction come last.
    if buffer is None or not plain or index_vars[-1] != support_vars[-1]:
        return found
    if list(found[1](plain)) != plain:
        node = buffer.get_origin_node() or next(iter(buffer.origins), "a reduction")
        record.note("view.indices", node, "counts its index in the order of the dimensions")
    return list(sizes), ir.same_reorder(plain), ir.inverse_reorder(plain)


def _select_tiling(original: Function, self: Any, fn_list: Any, var_sizes_list: Any) -> Any:
    """Vector code on a CPU counts its lanes as steps of the innermost loop."""
    factors, loops, *rest = original(self, fn_list, var_sizes_list)
    kept, reduced = max(var_sizes_list, key=lambda sizes: len(sizes[1]))
    outer = range(len(kept), len(kept) + len(reduced) - 1)
    if any(loop in outer for loop in loops) and any(map(_is_counted, _get_loop_body(fn_list))):
        factors, loops = [], []
        buffer = V.graph.scheduler.current_node.get_nodes()[0].node
        kernel = next(iter(buffer.origins), "a reduction")
        record.note("view.indices", kernel, "counts its index without vector code")
    return factors, loops, *rest


def install(edit: Edit) -> None:
    edit.wrap(TilingSelect, "select_tiling", _select_tiling)
    edit.need(ir, "same_reorder", "inverse_reorder")
    edit.wrap(ir.ComputedBuffer, "simplify_and_reorder", _simplify_and_reorder)
    edit.wrap(ir.ComputedBuffer, "_apply_loop_reordering", _reorder)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        return (x.t() * 3).argmax()

    return Demo(fn, [(rand(device, 5, 7),) for _ in range(3)])
