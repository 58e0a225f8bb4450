"""Pools, norms and upsampling fail to trace, or lose channels-last, on an unbacked batch.

They ask which memory format their input suggests. The C++ rule guards on the size being 0,
and the Python rule answers "contiguous" because it might be. The answer only picks a layout,
so here it is given for a typical size.

https://github.com/pytorch/pytorch/issues/82846
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import _prims_common
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.sym_node import SymNode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import _disable_current_modes

from .._infra.composite import wrap_composite
from .._infra.demo import Demo, masks, rand
from .._infra.edit import Edit, Function
from .._strides.examples import evaluate, example, has_unbacked, is_unbacked
from .._strides.layouts import is_strided

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def _python_rule(original: Function, shape: Sequence[Any], strides: Sequence[Any]) -> bool:
    if is_unbacked((*shape, *strides)):
        shape, strides = example(shape), example(strides)
    return original(shape, strides)


def _guess(thread: int, original: Function, self: Any, file: str, line: int) -> bool:
    if threading.get_ident() == thread:
        return bool(evaluate(self.expr, self.shape_env))
    return original(self, file, line)


def _guesses() -> Edit:
    guesses = Edit()
    guesses.wrap(SymNode, "guard_bool", functools.partial(_guess, threading.get_ident()))
    return guesses


def _frozen_convolution(original: Function, x: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """The meta of the op that freezing puts in asks the C++ rule about a tensor of its own."""
    with _guesses() if has_unbacked(x) else contextlib.nullcontext():
        return original(x, *args, **kwargs)


def _answer_in_advance(original: Function, *args: Any, **kwargs: Any) -> Any:
    """The C++ rule cannot be wrapped, but each tensor remembers its first answer."""
    tensor = original(*args, **kwargs)
    symbolic = tensor._has_symbolic_sizes_strides
    if symbolic and is_strided(tensor) and tensor.dim() in _FORMATS and has_unbacked(tensor):
        with _guesses(), _disable_current_modes(), no_dispatch():
            torch.ops.aten.is_strides_like_format(tensor, _FORMATS[tensor.dim()])
    return tensor


def _global_pool(original: Function, x: torch.Tensor, output_size: Sequence[Any]) -> torch.Tensor:
    """ATen makes this result channels-last with `as_strided_`, which needs a backed size."""
    rank = len(output_size) + 2
    is_global = rank == x.dim() and all(isinstance(n, int) and n == 1 for n in output_size)
    if (
        not (is_global and has_unbacked(x))
        or _prims_common.suggest_memory_format(x) != _FORMATS[rank]
    ):
        return original(x, output_size)
    means = x.mean(list(range(2, rank)))
    return means.view(x.size(0), *output_size, x.size(1)).movedim(-1, 1)


def install(edit: Edit) -> None:
    if hasattr(torch.ops.mkldnn, "_convolution_pointwise"):
        frozen = torch.ops.mkldnn._convolution_pointwise.default
        edit.wrap(frozen.py_kernels, torch._C.DispatchKey.Meta, _frozen_convolution)
        edit.refresh(frozen._dispatch_cache.clear)
    wrap_composite(edit, torch.ops.aten.adaptive_avg_pool2d.default, _global_pool)
    wrap_composite(edit, torch.ops.aten.adaptive_avg_pool3d.default, _global_pool)
    edit.wrap(_prims_common, "are_strides_like_channels_last_or_false", _python_rule)
    edit.need(SymNode, "guard_bool")
    edit.wrap(FakeTensor, "__new__", _answer_in_advance)
    edit.wrap(FunctionalTensor, "__new__", _answer_in_advance)


def demo(device: str) -> Demo:
    def fn(x: Any, keep: Any) -> Any:
        kept = x.movedim(1, -1)[keep].movedim(-1, 1)
        functional = torch.nn.functional
        return functional.avg_pool2d(kept, 2), functional.adaptive_avg_pool2d(kept, 1)

    x = rand(device, 5, 4, 6, 6, last=True)
    return Demo(fn, [(x, keep) for keep in masks(device, 5, 3, 1)])
