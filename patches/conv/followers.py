"""Pools, norms and upsampling fail to trace, or lose channels-last, on an unbacked batch.

They ask which memory format their input suggests. The C++ rule guards on the size being 0,
and the Python rule answers "contiguous" because it might be. The answer only picks a layout,
so here it is given for a typical size. So is batch norm's question, on CUDA, whether the batch is
small enough for cuDNN.

https://github.com/pytorch/pytorch/pull/163827
"""

from __future__ import annotations

import torch
from torch import Tensor, _prims_common
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from ...base.edit import Edit
from .._hooks.questions import ASKED
from .._infra.composite import wrap_composite
from .._infra.demo import Demo, masks, rand
from . import _suggest
from ._global_pool import global_pool


def install(edit: Edit) -> None:
    if hasattr(torch.ops.mkldnn, "_convolution_pointwise"):
        frozen = torch.ops.mkldnn._convolution_pointwise.default
        edit.wrap(frozen.py_kernels, torch._C.DispatchKey.Meta, _suggest.guessed_meta)
        edit.refresh(frozen._dispatch_cache.clear)
    wrap_composite(edit, torch.ops.aten.adaptive_avg_pool2d.default, global_pool)
    wrap_composite(edit, torch.ops.aten.adaptive_avg_pool3d.default, global_pool)
    edit.wrap(_prims_common, "are_strides_like_channels_last_or_false", _suggest.python_rule)
    edit.register(ASKED, _suggest.guessed_answer)
    edit.wrap(FakeTensor, "__new__", _suggest.answer_in_advance)
    edit.wrap(FunctionalTensor, "__new__", _suggest.answer_in_advance)


SYMPTOM = "crash: Could not guard on data-dependent expression"


def demo(device: str) -> Demo:
    def fn(x: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
        kept = x.movedim(1, -1)[keep].movedim(-1, 1)
        functional = torch.nn.functional
        return functional.avg_pool2d(kept, 2), functional.adaptive_avg_pool2d(kept, 1)

    x = rand(device, 5, 4, 6, 6, last=True)
    return Demo(fn, [(x, keep) for keep in masks(device, 5, 3, 1)])
