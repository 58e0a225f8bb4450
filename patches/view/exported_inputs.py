"""An AOTInductor package returns wrong numbers for an input that lies otherwise than its example.

The code is generated for the example's strides, and does not look at those that it is given. Here
it does, and works on a copy with the example's strides if they differ. No copy serves an
`as_strided` view with literal strides, which reads the caller's memory or else refuses. Nor does
the code look whether its inputs overlap: see `_package_overlap`.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._inductor import config, ir
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.graph import GraphLowering
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V
from torch.fx import Node

from ...base import record
from ...base.edit import Edit, Function
from ...base.layouts import is_dense, overlaps
from .._analysis.literal_windows import Windows, is_literal
from .._analysis.traits import Trait, has
from .._hooks.passes import JOINT
from .._infra.demo import Demo, rand
from .._lowering.conform import CPP
from .._lowering.order import guess
from ._package_offsets import check_offset, find_inputs
from ._package_overlap import checking_overlap
from ._windows import COPY, READ

_INPUT = """
#ifndef STRIDEGUARD_INPUT
#define STRIDEGUARD_INPUT
#include <stdexcept>
// Gives an input the strides of its example and, at the end of the call, hands back any update.
struct StrideguardInput {
    AtenTensorHandle given = nullptr, copy = nullptr;
    template <typename Handle>
    StrideguardInput(Handle& tensor, std::initializer_list<int64_t> size,
                     std::initializer_list<int64_t> stride, bool written, bool takes_dense,
                     const char* refusal) {
        int64_t dim, *strides, count = 1, span = 1;
        AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(tensor, &dim));
        AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(tensor, &strides));
        bool differ = false;
        for (int64_t d = 0; d < dim && dim == int64_t(size.size()); ++d) {
            if (size.begin()[d] == 0) return;
            differ |= size.begin()[d] > 1 && strides[d] != stride.begin()[d];
            count *= size.begin()[d];
            span += (size.begin()[d] - 1) * strides[d];
        }
        if (!differ || (takes_dense && span == count)) return;
        if (*refusal) throw std::runtime_error(refusal);
        if (written) AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(tensor, &given));
        strideguard_conform(tensor, size, stride, "");
        if (written) AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(tensor, &copy));
    }
    ~StrideguardInput() {
        if (!copy) return;
        aoti_torch_copy_(given, copy, 0);
        aoti_torch_delete_tensor_object(given);
        aoti_torch_delete_tensor_object(copy);
    }
};
#endif
"""
_OVERLAPS = "whose elements overlap and so cannot hold a copy. Export with a contiguous example."
_COUNTED = (
    "and the program's as_strided counts in the caller's memory. Call .contiguous() before it, or "
    "take its strides from .stride()."
)


def _is_only_memory(node: Node, through_maps: bool) -> bool:
    """Whether only as_strided views read it, so that the code is right without knowing its strides.

    An elementwise op between them leaves each value in its place, if the tensor is dense.
    """

    def is_map(user: Node) -> bool:
        is_unary = user.all_input_nodes == [node]
        return is_unary and torch.Tag.pointwise in getattr(user.target, "tags", ())

    return all(
        user.target in (READ, COPY)
        or has(user.target, Trait.READS_NO_ELEMENTS)
        or (through_maps and is_map(user) and _is_only_memory(user, through_maps))
        for user in node.users
    )


def _check(wrapper: Any, number: int, name: str, value: ir.TensorBox, counted: Node | None) -> None:
    """`counted` is the input's node, if a view with literal strides counts in its memory."""
    if counted and _is_only_memory(counted, through_maps=False):
        return
    sizes, strides = value.get_size(), value.get_stride()
    why = (
        _COUNTED if counted else _OVERLAPS * overlaps([*map(guess, sizes)], [*map(guess, strides)])
    )
    refusal = why and f"strideguard: input {number} has other strides than its example, {why}"
    takes_dense = counted and is_dense(counted.meta["val"]) and _is_only_memory(counted, True)
    flags = (str(bool(each)).lower() for each in (name in V.graph.mutated_inputs, takes_dense))
    arguments = ", ".join([*map(wrapper.codegen_shape_tuple, (sizes, strides)), *flags])
    wrapper.prefix.writeline(f'StrideguardInput {name}_layout({name}, {arguments}, "{refusal}");')
    what = f"input {number} lies otherwise than its example; {record.cost(True)}"
    record.add_check(record.action("view.exported_inputs", "the package", what))


def _check_inputs(wrapper: Any) -> None:
    wrapper.header.splice(CPP + _INPUT)
    windows = Windows(V.graph.module.graph)
    under = {window: windows.inputs_under(window) for window in windows.nodes}
    counted = {node for window in filter(is_literal, under) for node in under[window]}
    nodes = {node.target: node for node in V.graph.module.graph.find_nodes(op="placeholder")}
    with checking_overlap(wrapper, nodes, set().union(*under.values())):
        for number, (name, value) in enumerate(V.graph.graph_inputs.items()):
            if not isinstance(value, ir.TensorBox):
                continue
            node = nodes[name]
            check_offset(wrapper, number, node, value)
            if any(n != 1 for n in value.get_size()):
                _check(wrapper, number, name, value, node if node in counted else None)


def _codegen_inputs(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(self, *args, **kwargs)
    takes_tensors = not config.aot_inductor.use_minimal_arrayref_interface
    if V.graph.aot_mode and takes_tensors and not V.graph.is_const_graph:
        _check_inputs(self)
    return result


def install(edit: Edit) -> None:
    edit.need(CppWrapperCpu, "codegen_shape_tuple")
    edit.need(GraphLowering, "aot_mode", "is_const_graph", "graph_inputs", "mutated_inputs")
    edit.need(Scheduler, "nodes", "mutation_real_name")
    edit.register(JOINT, find_inputs)
    edit.wrap(CppWrapperCpu, "codegen_inputs", _codegen_inputs)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        return x.contiguous().view(-1) * 2

    return Demo(fn, [(rand(device, 3, 5),), (rand(device, 5, 3).t(),)], export=True)
