"""Runs Inductor's Triton kernels, and users' own, in Triton's interpreter on CPU tensors.

TRITON_INTERPRET would not do: with it, `@triton.jit` gives an object that Dynamo does not know.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import types
from collections.abc import Iterator
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.compile_fx
import triton
from torch._dynamo.device_interface import CpuInterface
from torch._inductor import async_compile, config, scheduler
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch.utils import _triton
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from ...patches._infra.demo import PADDING
from ...patches._infra.edit import Edit, Function
from ..core.errors import Unchecked
from ..core.report import brief
from . import libdevice
from .launches import Launches

TARGET = GPUTarget("cuda", 90, 32)
_BLOCK = 128
_HEURISTICS = ("pointwise", "reduction", "persistent_reduction", "user_autotune", "foreach")
_interpreted = functools.cache(interpreter.InterpretedFunction)
_state = threading.local()


class _Kernel:
    """What Inductor's generated code calls in place of an autotuner: one config, no timing."""

    def __init__(self, kernel: Any, meta: dict[str, Any], constants: dict[str, Any]) -> None:
        self.kernel, self.meta, self.constants = kernel, meta, constants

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


def _launch(
    launches: Launches, kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any
) -> None:
    if warmup:
        return
    named = {**dict(zip(kernel.arg_names, args, strict=False)), **kwargs}
    if any(getattr(value, "dtype", None) == torch.bfloat16 for value in named.values()):
        raise Unchecked("Triton's interpreter has no bfloat16 arithmetic")
    known = {name: value for name, value in named.items() if name in kernel.arg_names}
    try:
        with launches.of(kernel.fn, known), _quiet_numpy():
            _interpreted(kernel.fn).run(grid=grid, warmup=False, **known)
    except interpreter.InterpreterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, (IndexError, AssertionError)):
            raise cause from None  # a bad access or a device assertion: it fails on a GPU too
        raise Unchecked(
            f"the interpreter cannot run {kernel.fn.__name__}: {brief(cause)}"
        ) from error


def _quiet_numpy() -> Any:
    return interpreter.np.errstate(all="ignore")  # masked lanes compute rubbish, as on a GPU


def _first_config(self: Any, *args: Any, **kwargs: Any) -> Any:
    chosen = self.configs[0]
    if chosen.pre_hook:
        chosen.pre_hook(
            {**dict(zip(self.arg_names, args, strict=False)), **kwargs, **chosen.kwargs}
        )
    return self.fn.run(*args, **kwargs, **chosen.kwargs)


def _index_of_one_element(original: Function, tensor: Any, *scope: Any) -> None:
    """Some versions of Triton call int() on an array of one element, which NumPy now refuses."""
    original(tensor, *scope)
    put = scope[0].set_attr if scope else setattr
    put(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _as_if_on_a_gpu(edit: Edit) -> None:
    def nothing(*_: Any, **__: Any) -> None:
        return None

    edit.replace(_triton, "triton_hash_with_backend", lambda: "interpreter")
    for module in (_triton, scheduler):
        if hasattr(module, "has_triton"):
            edit.replace(module, "has_triton", lambda **_: True)
    edit.replace(CpuInterface, "raise_if_triton_unavailable", nothing)
    edit.replace(triton_helpers, "set_driver_to_cpu", nothing)
    edit.replace(triton_helpers, "set_driver_to_gpu", nothing)
    edit.wrap(triton.compiler.compiler, "make_backend", lambda original, target: original(TARGET))


@contextlib.contextmanager
def _driver() -> Iterator[None]:
    drivers = triton.runtime.driver
    before = drivers._active
    drivers.set_active(types.SimpleNamespace(get_current_target=lambda: TARGET))
    try:
        yield
    finally:
        drivers.set_active(before)


@contextlib.contextmanager
def interpreting() -> Iterator[Launches]:
    """Within the block, Inductor generates Triton for the CPU, pads as on a GPU, and interprets."""
    if (outer := getattr(_state, "launches", None)) is not None:
        outer.clear()
        yield outer
        return
    launches, edit = Launches(), Edit()
    _as_if_on_a_gpu(edit)
    launches.watch_memory(edit)
    libdevice.provide(edit)
    edit.replace(JITFunction, "__call__", lambda self, *a, **k: _interpreted(self.fn)(*a, **k))
    edit.replace(JITFunction, "run", functools.partial(_launch, launches))
    edit.replace(Autotuner, "run", _first_config)
    edit.replace(async_compile.AsyncCompile, "triton", _load)
    edit.wrap(interpreter, "_patch_lang_tensor", _index_of_one_element)
    for name in _HEURISTICS:
        edit.replace(triton_heuristics, name, _heuristic)
    settings = {**PADDING, "cpu_backend": "triton", "compile_threads": 1, "fx_graph_cache": False}
    no_cache = torch._functorch.config.patch(enable_autograd_cache=False)
    _state.launches = launches
    try:
        with edit, _driver(), config.patch(settings), no_cache:
            yield launches
    finally:
        _state.launches = None
