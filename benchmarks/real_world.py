"""The harness on code that we did not write, and what a check costs: `make real-world`.

torchvision's operators are checked if it is installed. Exits with 1 on an alarm about a model.
"""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Iterator
from typing import Any

import torch

import strideguard
from strideguard.activation.selection import DEFAULT

from .models import models
from .timing import build, seconds, table


def check_models() -> bool:
    rows, quiet = [("model", "dtype", "gradients", "verdict")], True
    for name, model, x in models("cpu"):
        for dtype, grad in [(torch.float32, False), (torch.float32, True), (torch.bfloat16, True)]:
            args = (x.to(dtype) if x.is_floating_point() else x,)
            with torch.set_grad_enabled(grad):
                if not grad:
                    _cost_of_a_check(name, model, args)
                    continue
                report = strideguard.check(
                    model.to(dtype), args, layouts="given", raise_exception=False
                )
            quiet &= report.ok
            print(report, file=sys.stderr)
            rows.append((name, str(dtype), "compared", "no fault" if report.ok else "ALARM"))
    table(*rows)
    return quiet


def _cost_of_a_check(name: str, model: Any, args: Any) -> None:
    build(model, args, DEFAULT)  # fills the cache of binaries for both
    one_compile = build(model, args, DEFAULT).seconds
    one_check = seconds(lambda: strideguard.check(model, args, layouts="given"))
    print(f"{name}: one check takes {one_check / one_compile:.2f} times one compile\n", flush=True)


def vision_calls() -> Iterator[tuple[Any, tuple[Any, ...]]]:
    import torchvision  # noqa: F401

    def rand(*shape: int) -> torch.Tensor:
        return torch.randn(*shape, requires_grad=True)

    ops = torch.ops.torchvision
    corners = torch.rand(12, 2) * 4
    boxes = torch.cat([corners, corners + 1 + torch.rand(12, 2) * 3], 1)
    yield ops.nms, (boxes, torch.rand(12), 0.3)
    rois = torch.cat([torch.arange(12.0)[:, None] % 2, boxes], 1)
    yield ops.roi_align, (rand(2, 3, 8, 8), rois, 1.0, 2, 2, 2, False)
    tensors = rand(2, 4, 6, 6), rand(5, 4, 3, 3), rand(2, 18, 4, 4), rand(2, 9, 4, 4), rand(5)
    yield ops.deform_conv2d, (*tensors, 1, 1, 0, 0, 1, 1, 1, 1, True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["models", "torchvision"])
    only = parser.parse_args().only
    torch.manual_seed(0)
    if only != "models" and importlib.util.find_spec("torchvision"):
        for op, args in vision_calls():
            print(strideguard.check_op(op, args, raise_exception=False), end="\n\n")
    return int(only != "torchvision" and not check_models())


if __name__ == "__main__":
    sys.exit(main())
