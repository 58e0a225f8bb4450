"""A built-in kernel reads an argument as if it had a layout that nothing gives it.

`flex_attention` on a CPU wants the features innermost, but torch checks that only for tensors that
are in memory already. The backward of `adaptive_max_pool3d` wants its indices contiguous, as its
own forward returns them, and a decomposition's are not. `matrix_exp` raises for a batch that it
cannot view as one dimension.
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

from ...base import record
from ...base.edit import Edit, Function
from .._analysis.stride_uses import argument, fake_of
from .._hooks.lowering import REQUIRE, Requirement, calls_of, of_use
from .._infra.demo import Demo, rand

aten = torch.ops.aten


def _require(graph: GraphLowering) -> Iterator[Requirement]:
    for node in calls_of(graph, aten.adaptive_max_pool3d_backward.default):
        value = (indices := argument(node, 2)).meta["val"]
        like = fake_of(value.fake_mode, value.new_empty, value.shape)
        yield Requirement(indices, like, "its kernel takes them for granted", node, one_use=True)


def _as_in_eager(graph: GraphLowering) -> Iterator[Requirement]:
    for node in calls_of(graph, aten.linalg_matrix_exp.default):
        yield from of_use(argument(node, 0), node, "its kernel takes a view of its batch")


def _innermost_will_be_last(x: Any) -> bool | None:
    """None if its layout is settled."""
    buffer = x.data.data if isinstance(x.data, ir.StorageBox) else None
    if not (isinstance(buffer, ir.ComputedBuffer) and isinstance(buffer.layout, ir.FlexibleLayout)):
        return None
    order = buffer.get_fill_order()
    return not order or order[0] == len(order) - 1


def _features_innermost(original: Function, x: Any) -> Any:
    x.realize()
    fits = _innermost_will_be_last(x)
    if fits is None and ir.is_storage_and_layout(x):
        ir.as_storage_and_layout(x)  # a view's base may not move any more
        return original(x)
    if fits is None:  # a view that has no strides yet
        return original(ir.TensorBox(ir.ExternKernel.realize_input(x)))
    if not fits:
        record.note("ops.assumed", V.graph.current_node, "is handed its features innermost")
    return x if fits else ir.ExternKernel.require_contiguous(x)


def install(edit: Edit) -> None:
    edit.register(REQUIRE, _require)
    edit.register(REQUIRE, _as_in_eager)
    edit.wrap(flex_cpu, "contiguous_last_dim", _features_innermost)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    from torch.nn.attention.flex_attention import flex_attention

    def fn(q: Tensor, k: Tensor, v: Tensor) -> Any:
        if not torch.compiler.is_compiling():  # flex_attention would trace in eager too
            return (q.sin() @ k.mT / 4).softmax(-1) @ v
        return flex_attention(q.sin().contiguous(), k, v)

    q = rand(device, 1, 2, 12, 16, last=True)
    config = {"cpp.simdlen": None}  # its kernel needs vector code
    return Demo(fn, [(q, *(rand(device, 1, 2, 12, 16) for _ in "kv"))], config=config)
