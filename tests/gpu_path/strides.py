"""Records the strides that a device's kernels return, and sets a record against the trace.

`python -m tests.gpu_path.strides FILE --device cuda` does both. A record from a GPU that is put
in `records/` is replayed on fake CUDA tensors by the tests.
"""

import argparse
import itertools
import json
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.nn.functional as F
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from strideguard.base.layouts import agree
from strideguard.tensors.derived import derive
from tests.gpu_path.fake_cuda import Tensors, an_h100

aten = torch.ops.aten
FORMAT, SIZE, CHANNELS = 1, (2, 8, 5, 6), 8
LAYOUTS = ("contiguous", "channels_last", "permuted", "stepped")


def _volume(x):
    return x.unsqueeze(2)[:, :, [0, 0]].movedim(1, -1).contiguous().movedim(-1, 1)


def _norm(x, training, affine=True):
    ones = x.new_ones(CHANNELS)
    weight = ones if affine else None
    return F.batch_norm(x, ones.clone(), ones.clone(), weight, weight, training)


def _norm_backward(x, training):
    ones = [x.new_ones(CHANNELS)] * 5
    return aten.native_batch_norm_backward(x, x, *ones, training, 1e-5, [True] * 3)[0]


def _weight(x, *size, last=False):
    weight = x.new_ones(size)
    return weight.movedim(1, -1).contiguous().movedim(-1, 1) if last else weight


CONVOLUTIONS = {
    "conv": lambda x: F.conv2d(x, _weight(x, 4, 8, 3, 3)),
    "conv_last_weight": lambda x: F.conv2d(x, _weight(x, 4, 8, 3, 3, last=True)),
    "conv_1x1": lambda x: F.conv2d(x, _weight(x, 4, 8, 1, 1)),
    "conv_depthwise": lambda x: F.conv2d(x, _weight(x, 8, 1, 3, 3), groups=8),
    "conv_one_channel": lambda x: F.conv2d(x[:, :1], _weight(x, 4, 1, 3, 3)),
    "conv_transposed": lambda x: F.conv_transpose2d(x, _weight(x, 8, 4, 3, 3)),
    "conv_1d": lambda x: F.conv1d(x[:, :, 0], _weight(x, 4, 8, 3)),
    "conv_3d": lambda x: F.conv3d(_volume(x), _weight(x, 4, 8, 1, 3, 3)),
}
# Each with the format that ATen's source gives its result on CUDA, for a channels-last `x`.
LAST, CONTIGUOUS = torch.channels_last, torch.contiguous_format
OTHERS = {
    "nearest": (lambda x: F.interpolate(x[:, :3], scale_factor=2.0), LAST),
    "nearest_exact": (lambda x: F.interpolate(x[:, :3], size=7, mode="nearest-exact"), LAST),
    "bilinear": (lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"), LAST),
    "bicubic": (lambda x: F.interpolate(x, scale_factor=2.0, mode="bicubic"), LAST),
    "index": (lambda x: aten.index(x, [x.new_zeros(3, dtype=torch.long)]), LAST),
    "two_indices": (
        lambda x: aten.index(
            x[:, :, 0, 0], [(i := x.new_zeros(6, 5, 8, 2).long().permute(3, 2, 1, 0)), i[:1]]
        ),
        CONTIGUOUS,
    ),
    "roll": (lambda x: x.roll(1, 2), CONTIGUOUS),
    "glu_backward": (lambda x: aten.glu_backward(x[:, :4], x, 1), CONTIGUOUS),
    "reflect": (lambda x: F.pad(x, [1] * 4, "reflect"), CONTIGUOUS),
    "replicate": (lambda x: F.pad(x, [1] * 4, "replicate"), CONTIGUOUS),
    "reflect_3d": (lambda x: F.pad(_volume(x), [1] * 6, "reflect"), CONTIGUOUS),
    "replicate_3d": (lambda x: F.pad(_volume(x), [1] * 6, "replicate"), CONTIGUOUS),
    "reflect_backward": (lambda x: aten.reflection_pad2d_backward(x, x, [0] * 4), CONTIGUOUS),
    "replicate_backward": (lambda x: aten.replication_pad2d_backward(x, x, [0] * 4), CONTIGUOUS),
    "logsigmoid": (F.logsigmoid, LAST),
    "layer_norm": (lambda x: F.layer_norm(x, [6]), CONTIGUOUS),
    "grid_sample": (lambda x: F.grid_sample(x, x[..., :2], align_corners=False), CONTIGUOUS),
    "unpool": (lambda x: aten.max_unpool2d(x, torch.zeros_like(x).long(), [5, 6]), CONTIGUOUS),
    "bce": (lambda x: F.binary_cross_entropy(x, x.contiguous(), reduction="none"), LAST),
    "bce_backward": (
        lambda x: aten.binary_cross_entropy_backward(x.contiguous(), x, x, None, 0),
        LAST,
    ),
    "dropout_backward": (lambda x: aten.native_dropout_backward(x, x.contiguous() > 0, 2.0), LAST),
    "batch_norm": (lambda x: _norm(x, True), LAST),
    "batch_norm_eval": (lambda x: _norm(x, False), LAST),
    "batch_norm_not_affine": (lambda x: _norm(x, True, affine=False), LAST),
    "batch_norm_backward": (lambda x: _norm_backward(x, True), LAST),
    "batch_norm_eval_backward": (lambda x: _norm_backward(x, False), CONTIGUOUS),
    "mixed_dtypes": (lambda x: x.new_ones(()).int().expand(SIZE) * x, LAST),
}
CASES = {
    **CONVOLUTIONS,
    **{name: fn for name, (fn, _) in OTHERS.items()},
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "max_pool1d": lambda x: F.max_pool1d(x[:, :, 0], 2),
}


def traced(name, stride, dtype, device):
    """The case's fake result, as it is and as Inductor decomposes it."""
    mode, results = Tensors().mode, []
    on_gpu = an_h100() if device != "cpu" else nullcontext()
    with on_gpu, mode, enable_python_dispatcher(), torch.no_grad():
        x = torch.empty_strided(SIZE, stride, dtype=dtype, device=device)
        results.append(CASES[name](x))
        make_fx(lambda x: results.append(CASES[name](x)), select_decomp_table())(x)
    return results


def observed(device, names=CASES):
    """An entry for each case, layout and dtype."""
    for name, layout in itertools.product(names, LAYOUTS):
        for dtype in ("float32", "float16", "bfloat16", "float64")[: 4 if "conv" in name else 1]:
            x = derive(torch.rand(SIZE, device=device).to(getattr(torch, dtype)), layout)
            with torch.no_grad():
                result = CASES[name](x).stride()
            yield {"case": name, "layout": layout, "dtype": dtype, "x": x.stride(), "y": result}


def departures(entries, device):
    for entry in entries:
        for fake in traced(entry["case"], entry["x"], getattr(torch, entry["dtype"]), device):
            if not agree(fake.shape, fake.stride(), entry["y"]):
                yield "{case}, {layout}, {dtype}: {y} in eager".format(**entry) + (
                    f", {fake.stride()} in the trace"
                )


def read(path):
    head, *entries = map(json.loads, Path(path).read_text().splitlines())
    return head, entries


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("-k", default="", metavar="TEXT", help="only the cases named with this")
    options = parser.parse_args(argv)
    device = "cuda:0" if options.device == "cuda" else "cpu"
    gpu = torch.cuda.get_device_name() if options.device == "cuda" else None
    calls = wrong = failed = 0
    with options.file.open("w", buffering=1) as record:
        print(json.dumps({"format": FORMAT, "gpu": gpu, "torch": torch.__version__}), file=record)
        for name in (name for name in CASES if options.k in name):
            try:
                for entry in observed(device, [name]):
                    print(json.dumps(entry), file=record)
                    found = list(departures([entry], device))
                    print(*found, sep="\n", end="\n" * bool(found), flush=True)
                    calls, wrong = calls + 1, wrong + bool(found)
            except RuntimeError as error:
                print(f"{name} raised {error}", flush=True)
                failed += 1
    print(f"{wrong} of {calls} calls are traced with other strides; {failed} cases raised")
    return int(bool(wrong or failed or not calls))


if __name__ == "__main__":
    sys.exit(main())
