"""Makes Inductor generate Triton for CPU tensors, pad as on a GPU, and launch without timing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.compile_fx
from torch._dynamo.device_interface import CpuInterface
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor import async_compile, config, scheduler
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch.utils import _triton

from ..base.edit import Edit
from ..patches._infra.demo import PADDING
from ..process.errors import Unchecked

_BLOCK = 128
_HEURISTICS = ("pointwise", "reduction", "persistent_reduction", "user_autotune", "foreach")


def _body(kernel: Any) -> str:
    return getattr(kernel, "src", "").partition("(")[2].strip()


def _as_written(copy: Any) -> Any:
    """Returns the user's kernel that Inductor has copied, so that a fault is at the user's line."""
    kernels = (
        k.fn if hasattr(k, "configs") else k for k in kernel_side_table.id_to_kernel.values()
    )
    same = {k for k in kernels if _body(k) == _body(copy) and copy.__name__.startswith(k.__name__)}
    return same.pop() if len(same) == 1 else copy


class _Kernel:
    """What Inductor's generated code calls in place of an autotuner: one config, no timing."""

    def __init__(self, kernel: Any, meta: dict[str, Any], constants: dict[str, Any]) -> None:
        self.kernel, self.meta, self.constants = _as_written(kernel), meta, constants

    def run(self, *args: Any, stream: Any = None, **_: Any) -> None:
        names = self.kernel.arg_names
        if self.meta["grid_type"] in ("FixedGrid", "PrecomputedGrid"):  # a user's kernel
            fixed = [p.name for p in self.kernel.params if p.is_constexpr]
            constants = {name: self.constants[name] for name in fixed if name in self.constants}
            free = [name for name in names if name not in fixed]
            values = dict(
                zip([*free, *self.meta.get("extra_launcher_args", ())], args, strict=True)
            )
            given = {name: values[name] for name in free}
        else:
            values = given = dict(zip(names, args, strict=False))
            constants = {name: _BLOCK for name in names if name not in given}
        grid = triton_heuristics.GridExpr.from_meta(self.meta, {**self.constants, **constants})
        sizes = {**values}
        exec("\n".join(grid.prefix), sizes)  # torch's own formula, which is Python source
        shape = tuple(eval(str(axis), sizes) for axis in (grid.x_grid, grid.y_grid, grid.z_grid))
        self.kernel[shape](**given, **constants)


def _heuristic(*_: Any, inductor_meta: Any, triton_meta: Any, configs: Any = (), **__: Any) -> Any:
    constants = {**(configs[0] if configs else {}), **triton_meta["constants"]}
    return lambda kernel: _Kernel(kernel, inductor_meta, constants)


def _load(self: Any, kernel_name: str, source_code: str, device_str: str = "cpu") -> Any:
    # The comment keeps this module apart, in torch's cache, from one that was really compiled.
    kernel = getattr(PyCodeCache.load(f"{source_code}\n# interpreted\n"), kernel_name)
    if not isinstance(kernel, _Kernel):
        raise Unchecked(f"the interpreter cannot run kernels like {kernel_name}")
    return kernel


def install(edit: Edit) -> None:
    def nothing(*_: Any, **__: Any) -> None:
        return None

    edit.replace(_triton, "triton_hash_with_backend", lambda: "interpreter")
    for module in (_triton, scheduler):
        if hasattr(module, "has_triton"):
            edit.replace(module, "has_triton", lambda **_: True)
    edit.replace(CpuInterface, "raise_if_triton_unavailable", nothing)
    edit.replace(triton_helpers, "set_driver_to_cpu", nothing)
    edit.replace(triton_helpers, "set_driver_to_gpu", nothing)
    edit.replace(async_compile.AsyncCompile, "triton", _load)
    for name in _HEURISTICS:
        edit.replace(triton_heuristics, name, _heuristic)


@contextlib.contextmanager
def configured() -> Iterator[None]:
    settings = {**PADDING, "cpu_backend": "triton", "compile_threads": 1, "fx_graph_cache": False}
    with config.patch(settings), torch._functorch.config.patch(enable_autograd_cache=False):
        yield
