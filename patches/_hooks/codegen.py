"""Makes a kernel that Inductor did not generate keep the promise about its result's strides.

After the call, the generated code compares strides, and copies only if they differ. torch's own
assertion still follows. The code is self-contained, so it runs where strideguard is not installed.
"""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.virtualized import V

from .._infra.edit import Edit, Function

_ADVICE = (
    "The result is copied into the promised layout on every call. To save the copy, make "
    "register_fake return the kernel's strides, or make the kernel return the fake's."
)


def _strideguard_conform(tensor: Any, size: Any, stride: Any, op: Any, advice: str) -> Any:
    import warnings

    import torch

    pairs = zip(size, tensor.stride(), stride, strict=False)
    if tensor.shape != size or 0 in size or all(n == 1 or a == b for n, a, b in pairs):
        return tensor
    if op is not None and not hasattr(op, "strideguard_warned"):
        op.strideguard_warned = True
        warnings.warn(
            f"strideguard: {op} returned strides {tensor.stride()}, but its fake promised "
            f"{stride}. {advice}",
            RuntimeWarning,
            stacklevel=2,
        )
    return torch.empty_strided(size, stride, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


_PYTHON = inspect.getsource(_strideguard_conform).replace(": Any", "").replace(" -> Any", "")

_CPP = """
#ifndef STRIDEGUARD_CONFORM
#define STRIDEGUARD_CONFORM
#include <algorithm>
#include <cstdio>
#include <string>
#include <vector>
template <typename Handle>
static void strideguard_conform(Handle& tensor, const std::vector<int64_t>& size,
                                const std::vector<int64_t>& stride, const char* op) {
    int64_t rank = size.size(), dim, *sizes, *strides;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(tensor, &dim));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(tensor, &sizes));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(tensor, &strides));
    bool differ = false;
    for (int64_t d = 0; d < rank; ++d) {
        if (dim != rank || sizes[d] != size[d] || size[d] == 0) return;
        differ |= size[d] > 1 && strides[d] != stride[d];
    }
    if (!differ) return;
    static thread_local std::vector<std::string> warned;
    if (*op && !std::count(warned.begin(), warned.end(), op)) {
        warned.push_back(op);
        std::string real, fake;
        for (int64_t d = 0; d < rank; ++d) {
            real += (d ? ", " : "") + std::to_string(strides[d]);
            fake += (d ? ", " : "") + std::to_string(stride[d]);
        }
        std::fprintf(stderr,
                     "strideguard: %s returned strides (%s), but its fake promised (%s). %s\\n",
                     op, real.c_str(), fake.c_str(), ADVICE);
    }
    int32_t dtype, device, index;
    AtenTensorHandle raw;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor, &dtype));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor, &device));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_index(tensor, &index));
    AOTI_TORCH_ERROR_CODE_CHECK(
        aoti_torch_empty_strided(rank, size.data(), stride.data(), dtype, device, index, &raw));
    Handle copy(raw);
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(copy, tensor, 0));
    tensor = std::move(copy);
}
#endif
""".replace("ADVICE", json.dumps(_ADVICE))


def _producer(buffer: Any) -> Any:
    """The operator that allocates this buffer, if a copy of its result is as good as the result."""
    kernel = buffer.inputs[0] if isinstance(buffer, ir.MultiOutput) else buffer
    op = getattr(kernel, "op_overload", None)
    # Not their subclasses: a collective's result is not ready yet, and a ComplexView is a view.
    plain = type(kernel) in (ir.FallbackKernel, ir.ExternKernelAlloc)
    if not plain or not isinstance(op, torch._ops.OpOverload):
        return None
    if "c10d" in op.namespace or any(result.alias_info for result in op._schema.returns):
        return None
    return op


def _define(wrapper: Any, source: str) -> None:
    while hasattr(wrapper, "parent_wrapper"):
        wrapper = wrapper.parent_wrapper
    if not hasattr(wrapper, "strideguard_defined"):
        wrapper.strideguard_defined = True
        wrapper.header.splice(source)


def _emit(buffer: Any, wrapper: Any, op: Any) -> None:
    name = buffer.get_name()
    size = wrapper.codegen_shape_tuple(buffer.get_size())
    stride = wrapper.codegen_shape_tuple(buffer.get_stride())
    if V.graph.cpp_wrapper:
        _define(wrapper, _CPP)
        label = json.dumps(str(op) if op else "")
        wrapper.writeline(f"strideguard_conform({name}, {size}, {stride}, {label});")
    else:
        _define(wrapper, _PYTHON)
        blame = f"torch.ops.{op}, {_ADVICE!r}" if op else "None, ''"
        call = f"_strideguard_conform({name}, {size}, {stride}, {blame})"
        wrapper.writeline(f"if {name}.stride() != {stride}: {name} = {call}")


def conform_results(edit: Edit, wanted: Callable[[Any], bool], warn: bool = False) -> None:
    """Hold the results of each operator that `wanted` accepts to their promised strides."""

    def codegen_size_asserts(original: Function, self: Any, wrapper: Any) -> None:
        op = _producer(self)
        if op is not None and wanted(op) and not getattr(V.graph, "fx_wrapper", False):
            sizes, strides = self.get_size(), self.get_stride()
            # Overlapping strides cannot hold a copy, so they are left to the assertion.
            overlaps = any(s == 0 and n != 1 for n, s in zip(sizes, strides, strict=True))
            if any(n != 1 for n in sizes) and 0 not in sizes and not overlaps:
                _emit(self, wrapper, op if warn else None)
        original(self, wrapper)

    edit.need(ir, "MultiOutput", "FallbackKernel", "ExternKernelAlloc")
    edit.need(PythonWrapperCodegen, "codegen_shape_tuple", "writeline")
    edit.wrap(ir.ExternKernel, "codegen_size_asserts", codegen_size_asserts)
