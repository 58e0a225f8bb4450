"""`as_strided` with an offset, on an input that is a slice, is right for the first slice only.

The offset counts from the start of the storage, and compiled code counts from the input's first
element, so the input's own offset is built into the graph. But Dynamo does not guard on it, and
the cache keys leave it out. Here both take it in, for a graph that has such a call. As with sizes,
the next compile makes the offset symbolic, and then serves every slice.

https://github.com/pytorch/pytorch/issues/175325
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._dynamo.symbolic_convert import tls
from torch._dynamo.utils import ExactWeakKeyDictionary
from torch._guards import CompileContext
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from .._infra import record
from .._infra.cache import KEYS
from .._infra.demo import Demo, rand
from .._infra.edit import Edit, Function
from .._strides.layouts import is_strided, may_overlap

# For each function, the inputs that a graph of it is guarded on, with the offset that it wants.
_guarded = ExactWeakKeyDictionary()


def _calls(gm: GraphModule) -> Iterator[tuple[str, Node]]:
    for module in gm.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            if node.op.startswith("call") and node.args and isinstance(node.args[0], Node):
                yield getattr(node.target, "__name__", str(node.target)), node


def _counts_from_storage(name: str, node: Node) -> bool:
    position = 4 if "scatter" in name else 3
    given = node.args[position] if len(node.args) > position else node.kwargs.get("storage_offset")
    return name.startswith("as_strided") and given is not None


def _may_be_cut_again(name: str, node: Node) -> bool:
    """aten.unfold_write makes a write through such a view one at an offset of the base."""
    value = node.meta.get("example_value")
    if name == "unfold":
        return is_strided(value) and may_overlap(value)
    return name == "as_strided" and node.all_input_nodes[0].op != "placeholder"


def _storage(node: Node) -> int | None:
    value = node.all_input_nodes[0].meta.get("example_value")
    return value.untyped_storage()._cdata if is_strided(value) else None


def _guard(original: Function, self: Any, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    calls = [(name, node) for name, node in _calls(gm) if name.startswith(("as_strided", "unfold"))]
    counted = {_storage(node): node for name, node in calls if _counts_from_storage(name, node)}
    recut = {_storage(node): node for name, node in calls if _may_be_cut_again(name, node)}
    inputs = [arg for arg in self.graphargs if is_strided(arg.fake_tensor)] if calls else []
    compiled = original(self, gm, *args, **kwargs)
    # Other backends than Inductor hand the op the input itself, unless AOTAutograd has computed
    # with its offset, for a gradient or for an update.
    by_inductor = bool(record.current().stack_traces)
    through_aot = by_inductor or self.tracing_context.fw_metadata is not None
    for arg in inputs if through_aot else ():
        fake = arg.fake_tensor
        storage, written = fake.untyped_storage()._cdata, fake.is_inference() or fake._version > 0
        node = counted.get(storage) if by_inductor or fake.requires_grad else None
        node = node or (written and (counted.get(storage) or recut.get(storage)))
        if node and arg.source:
            _depend_on(self.root_tx.f_code, arg.source, fake.storage_offset(), node)
    return compiled


def _depend_on(code: CodeType, source: Any, offset: int | torch.SymInt, node: Node) -> None:
    if isinstance(offset, int):
        _guarded[code] = {source: offset, **_guarded.get(code, {})}
        guard = TensorPropertySource(source, TensorProperty.STORAGE_OFFSET)
        install_guard(guard.make_guard(GuardBuilder.EQUALS_MATCH))
    how = "is guarded on" if isinstance(offset, int) else "is computed at run time from"
    record.note("view.input_offset", node, f"{how} the storage offset of its input")


def _has_changed(source: Any, offset: int) -> bool:
    """Whether this is a recompile, and the offset another than the first graph is guarded on."""
    tx, compile_id = getattr(tls, "current_tx", None), CompileContext.current_compile_id()
    if tx is None or not (compile_id and compile_id.frame_compile_id):
        return False
    return _guarded.get(tx.output.root_tx.f_code, {}).get(source.base, offset) != offset


def _create_symbol(
    original: Function, self: ShapeEnv, val: int, source: Any, *args: Any, **kwargs: Any
) -> Any:
    is_offset = getattr(source, "prop", None) is TensorProperty.STORAGE_OFFSET
    if is_offset and "dynamic_dim" in kwargs and _has_changed(source, val):
        kwargs["dynamic_dim"] = DimDynamic.DYNAMIC
    return original(self, val, source, *args, **kwargs)


def _offsets(gm: GraphModule, inputs: Sequence[Any]) -> list[str]:
    if any(_counts_from_storage(*call) or _may_be_cut_again(*call) for call in _calls(gm)):
        return [str(each.storage_offset()) for each in inputs if is_strided(each)]
    return []


def install(edit: Edit) -> None:
    edit.need(OutputGraph, "graphargs")
    edit.wrap(OutputGraph, "call_user_compiler", _guard)
    edit.wrap(ShapeEnv, "create_symbol", _create_symbol)
    edit.hand(KEYS, _offsets)


def demo(device: str) -> Demo:
    calls = [(rand(device, 35 + offset)[offset:],) for offset in (5, 7)]
    return Demo(lambda x: x.as_strided((3, 2), (4, 1), 8) * 2, calls)
