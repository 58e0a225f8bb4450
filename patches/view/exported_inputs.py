"""An AOTInductor package returns wrong numbers for an input that lies otherwise than its example.

The code is generated for the example's strides, and does not look at those that it is given. Here
it does, and works on a copy with the example's strides if they differ.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch._inductor import config, ir
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V

from ...base import record
from ...base.edit import Edit, Function
from ...base.layouts import overlaps
from .._infra.demo import Demo, rand
from .._lowering.conform import CPP
from .._lowering.order import guess

_INPUT = """
#ifndef STRIDEGUARD_INPUT
#define STRIDEGUARD_INPUT
#include <stdexcept>
// Gives an input the strides of its example and, at the end of the call, hands back any update.
struct StrideguardInput {
    AtenTensorHandle given = nullptr, copy = nullptr;
    template <typename Handle>
    StrideguardInput(Handle& tensor, std::initializer_list<int64_t> size,
                     std::initializer_list<int64_t> stride, bool written, const char* refusal) {
        int64_t dim, *strides;
        AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(tensor, &dim));
        AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(tensor, &strides));
        bool differ = false;
        for (int64_t d = 0; d < dim && dim == int64_t(size.size()); ++d) {
            if (size.begin()[d] == 0) return;
            differ |= size.begin()[d] > 1 && strides[d] != stride.begin()[d];
        }
        if (!differ) return;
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
_REFUSAL = (
    "strideguard: input {} has other strides than its example, whose elements overlap and so "
    "cannot hold a copy. Export with a contiguous example."
)


def _check(wrapper: Any, number: int, name: str, value: ir.TensorBox) -> None:
    sizes, strides = value.get_size(), value.get_stride()
    refusal = _REFUSAL.format(number) * overlaps([*map(guess, sizes)], [*map(guess, strides)])
    written = str(name in V.graph.mutated_inputs).lower()
    layout = ", ".join(map(wrapper.codegen_shape_tuple, (sizes, strides)))
    wrapper.prefix.writeline(
        f'StrideguardInput {name}_layout({name}, {layout}, {written}, "{refusal}");'
    )
    what = f"input {number} lies otherwise than its example; {record.cost(True)}"
    record.add_check(record.action("view.exported_inputs", "the package", what))


def _codegen_inputs(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(self, *args, **kwargs)
    takes_tensors = not config.aot_inductor.use_minimal_arrayref_interface
    if V.graph.aot_mode and takes_tensors and not V.graph.is_const_graph:
        self.header.splice(CPP + _INPUT)
        for number, (name, value) in enumerate(V.graph.graph_inputs.items()):
            if isinstance(value, ir.TensorBox) and any(n != 1 for n in value.get_size()):
                _check(self, number, name, value)
    return result


def install(edit: Edit) -> None:
    edit.need(CppWrapperCpu, "codegen_shape_tuple")
    edit.need(GraphLowering, "aot_mode", "is_const_graph", "graph_inputs", "mutated_inputs")
    edit.wrap(CppWrapperCpu, "codegen_inputs", _codegen_inputs)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        return x.contiguous().view(-1) * 2

    return Demo(fn, [(rand(device, 3, 5),), (rand(device, 5, 3).t(),)], export=True)
