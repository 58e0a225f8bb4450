"""A view as a complex type, or as one of another width, raises "stride must be 1".

Such a view needs the last dimension to be innermost, as it was in eager. Inductor drops a
`.contiguous()` before it and lays the tensor out as it likes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._inductor.graph import GraphLowering
from torch.fx import Node
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from ...base.edit import Edit, Function
from ...base.examples import example
from ...base.layouts import dense, is_strided, order_of
from .._analysis import traced
from .._analysis.stride_uses import argument
from .._hooks.lowering import REQUIRE, Requirement, calls_of, of_use
from .._infra.demo import Demo, rand

aten = torch.ops.aten


def _require(graph: GraphLowering) -> Iterator[Requirement]:
    for node in calls_of(graph, aten.view.dtype, aten.view_as_complex.default):
        source = argument(node, 0)
        if source.meta["val"].itemsize != node.meta["val"].itemsize:
            yield from of_use(source, node, "the last stride must be 1")


def _last_stride(value: Any) -> int | None:
    return example(value.stride())[-1] if is_strided(value) and value.dim() else None


def _fake_again(original: Function, self: Any, n: Node) -> Any:
    """Inductor's passes may have changed the input's fake, which the pin will overrule."""
    source: Any = n.args[0] if n.target in (aten.view.dtype, aten.view_as_complex.default) else None
    if not isinstance(source, Node) or not traced.is_known(source):
        return original(self, n)
    fake, eager = self.env[source], traced.value(source)
    if _last_stride(eager) != 1 or _last_stride(fake) == 1:
        return original(self, n)
    with self._mode:
        self.env[source] = fake.as_strided(fake.shape, dense(fake.shape, order_of(eager)), 0)
    try:
        return original(self, n)
    finally:
        self.env[source] = fake


def install(edit: Edit) -> None:
    edit.wrap(FakeTensorProp, "run_node", _fake_again)
    edit.register(REQUIRE, _require)


SYMPTOM = "crash: self.stride(-1) must be 1 to view"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        return x.t().contiguous().view(torch.complex64).abs()

    return Demo(fn, [(rand(device, 4, 6),)])
