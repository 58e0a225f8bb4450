"""`as_strided` with an offset, on an input that is a slice, is right for the first slice only.

The offset counts from the start of the storage, and compiled code counts from the input's first
element, so the input's own offset is built into the graph. But Dynamo does not guard on it, and
the cache keys leave it out. Here both take it in, for a graph that has such a call.

https://github.com/pytorch/pytorch/issues/175325
"""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._inductor import codecache

from .._infra.demo import Demo, rand
from .._infra.edit import Edit, Function
from .._strides.layouts import is_strided


def _counts_from_storage(node: torch.fx.Node) -> bool:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    if not node.op.startswith("call") or not name.startswith("as_strided"):
        return False
    position = 4 if "scatter" in name else 3
    given = node.args[position] if len(node.args) > position else node.kwargs.get("storage_offset")
    return given is not None


def _windows(gm: Any) -> list[torch.fx.Node]:
    return list(filter(_counts_from_storage, gm.graph.nodes)) if hasattr(gm, "graph") else []


def _guard(original: Function, self: Any, gm: Any, *args: Any, **kwargs: Any) -> Any:
    values = (node.args[0].meta.get("example_value") for node in _windows(gm) if node.args)
    storages = {value.untyped_storage()._cdata for value in values if is_strided(value)}
    for arg in self.graphargs if storages else ():
        fake = arg.fake_tensor
        read = is_strided(fake) and fake.untyped_storage()._cdata in storages
        if read and arg.source and isinstance(fake.storage_offset(), int):
            offset = TensorPropertySource(arg.source, TensorProperty.STORAGE_OFFSET)
            install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))
    return original(self, gm, *args, **kwargs)


def _key(
    original: Function, self: Any, gm: Any, example_inputs: Any, *args: Any, **kwargs: Any
) -> None:
    original(self, gm, example_inputs, *args, **kwargs)
    if _windows(gm):
        self.storage_offsets = [str(t.storage_offset()) for t in example_inputs if is_strided(t)]


def install(edit: Edit) -> None:
    edit.need(OutputGraph, "graphargs")
    edit.wrap(OutputGraph, "call_user_compiler", _guard)
    edit.wrap(codecache.FxGraphHashDetails, "__init__", _key)


def demo(device: str) -> Demo:
    calls = [(rand(device, 35 + offset)[offset:],) for offset in (5, 7)]
    return Demo(lambda x: x.as_strided((3, 2), (4, 1), 8) * 2, calls)
