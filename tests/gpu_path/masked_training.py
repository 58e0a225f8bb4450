"""Lowers a training step on a masked batch for an H100 that is not there, and builds its kernels.

It needs a process of its own: see `without_streams`.
"""

import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.gpu_path.fake_cuda import Tensors, built_for_sm_90, sources_of


def without_streams():
    """Autograd asks the driver for the streams of the accelerator, so name another as that."""
    _setup_privateuseone_for_python_backend()


def one_block():
    stem = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    return nn.Sequential(*stem, nn.AdaptiveAvgPool2d(1)), lambda result: result


def resnet_50():
    import transformers

    return transformers.ResNetModel(transformers.ResNetConfig()), lambda out: out.pooler_output


def main(name):
    (model, pooled), make = {"one_block": one_block, "resnet_50": resnet_50}[name](), Tensors()
    state = {
        name: make(*t.shape, last=t.dim() == 4, dtype=t.dtype).requires_grad_(t.requires_grad)
        for name, t in model.state_dict(keep_vars=True).items()
    }

    def fn(x, keep, *values):
        rows = torch.ops.aten.index(x, [keep])
        torch._check(rows.size(0) >= 1)
        given = dict(zip(state, values, strict=True))
        return pooled(torch.func.functional_call(model, given, rows))

    without_streams()
    inputs = [make(6, 3, 64, 64, last=True), make(6, dtype=torch.bool), *state.values()]
    for side, (source, _) in zip(("forward", "backward"), sources_of(fn, inputs), strict=True):
        with tempfile.TemporaryDirectory() as folder:
            built = [each for each in built_for_sm_90(source, Path(folder)) if each.asm["cubin"]]
        assert "convolution" in source and len(built) == source.count("async_compile.triton(")
        print(f"{side}: {len(built)} kernels built")


if __name__ == "__main__":
    main(sys.argv[1])
