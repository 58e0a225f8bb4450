"""The function that generated code calls to copy a result into its promised strides.

It is put into that code as text, in Python or C++, so the code runs where strideguard is not
installed.
"""

from __future__ import annotations

import inspect
import json
from typing import Any

ADVICE = (
    "The result is copied into the promised layout on every call. To save the copy, make "
    "register_fake return the kernel's strides, or make the kernel return the fake's."
)


def _strideguard_conform(
    tensor: Any, size: Any, stride: Any, op: Any, advice: str, action: Any
) -> Any:
    import sys
    import warnings

    import torch

    pairs = zip(size, tensor.stride(), stride, strict=False)
    if tensor.shape != size or 0 in size or all(n == 1 or a == b for n, a, b in pairs):
        return tensor
    if tell := getattr(sys.modules.get("strideguard.base.record"), "fired", None):
        tell(*action)
    if op is not None and not hasattr(op, "strideguard_warned"):
        op.strideguard_warned = True
        warnings.warn(
            f"strideguard: {op} returned strides {tensor.stride()}, but its fake promised "
            f"{stride}. {advice}",
            RuntimeWarning,
            stacklevel=2,
        )
    return torch.empty_strided(size, stride, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


PYTHON = inspect.getsource(_strideguard_conform).replace(": Any", "").replace(" -> Any", "")


CPP = """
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
""".replace("ADVICE", json.dumps(ADVICE))
