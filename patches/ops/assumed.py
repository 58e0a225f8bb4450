"""A built-in kernel reads an argument as if it had a layout that nothing gives it.

`flex_attention` on a CPU wants the features innermost, but torch checks that only for tensors that
are in memory already. The backward of `adaptive_max_pool3d` wants its indices contiguous, as its
own forward returns them, and a decomposition's are not.

https://github.com/pytorch/pytorch/issues/151365
https://github.com/pytorch/pytorch/issues/197888
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor.graph import GraphLowering
from torch._inductor.kernel.flex import flex_cpu
from torch._inductor.virtualized import V

from .._hooks.lowering import REQUIRE, Requirement, calls_of
from .._hooks.observers import argument, fake_of
from .._infra import record
from .._infra.demo import Demo, rand
from .._infra.edit import Edit, Function

aten = torch.ops.aten


def _require(graph: GraphLowering) -> Iterator[Requirement]:
    for node in calls_of(graph, aten.adaptive_max_pool3d_backward.default):
        value = (indices := argument(node, 2)).meta["val"]
        like = fake_of(value.fake_mode, value.new_empty, value.shape)
        yield Requirement(indices, like, "its kernel takes them for granted", node, one_use=True)


def _features_innermost(original: Function, x: Any) -> Any:
    if ir.is_storage_and_layout(x) and not isinstance(x.get_layout(), ir.FlexibleLayout):
        return original(x)
    x.realize()
    if ir.is_storage_and_layout(x) and ir.as_storage_and_layout(x)[1].stride[-1] == 1:
        return x
    record.note("ops.assumed", V.graph.current_node, "is handed its features innermost", True)
    return ir.ExternKernel.require_contiguous(x)


def install(edit: Edit) -> None:
    edit.hand(REQUIRE, _require)
    edit.wrap(flex_cpu, "contiguous_last_dim", _features_innermost)


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        return torch.nn.functional.adaptive_max_pool3d(x, (3, 2, 2))

    return Demo(fn, [(rand(device, 1, 3, 6, 4, 8, last=True, grad=True),)])
