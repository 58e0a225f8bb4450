"""Lets rules add guards for what a backend has built into a graph, once it has compiled it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._dynamo.symbolic_convert import tls
from torch._dynamo.utils import ExactWeakKeyDictionary
from torch._guards import CompileContext, TracingContext
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._pytree import tree_leaves

from ...base import record
from ...base.edit import Edit, Function, Rules
from ...base.layouts import is_strided
from ...base.operators import named_arguments, written_arguments
from .fakes import FAKE

_WRITTEN = "strideguard_written"
# For each function, the inputs that a graph of it is guarded on, with the offset that it wants.
_guarded = ExactWeakKeyDictionary()


class Compiled(NamedTuple):
    """A graph that has gone through AOTAutograd."""

    code: CodeType
    calls: list[tuple[str, Node]]
    inputs: list[Any]  # Dynamo's GraphArgs, of those that are tensors
    by_inductor: bool


def calls_in(gm: GraphModule) -> Iterator[tuple[str, Node]]:
    """Each call, a subgraph's too, after the name of what it calls."""
    for module in gm.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            if node.op.startswith("call"):
                yield getattr(node.target, "__name__", str(node.target)), node


def is_written(fake: torch.Tensor) -> bool:
    return hasattr(fake.untyped_storage(), _WRITTEN)


def _mark_writes(mode: Any, op: Any, args: Any, kwargs: Any) -> Any:
    """A fake's version does not tell: making one that shares a storage counts as an update."""
    names = written_arguments(op) if isinstance(op, OpOverload) else None
    if names and torch.Tag.inplace_view not in op.tags:
        named = named_arguments(op, args, kwargs)
        for tensor in tree_leaves([named.get(name) for name in names]):
            if is_strided(tensor) and torch._C._has_storage(tensor):
                setattr(tensor.untyped_storage(), _WRITTEN, True)
    return NotImplemented


def _compile(original: Function, self: Any, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    calls = list(calls_in(gm))
    inputs = [arg for arg in self.graphargs if is_strided(arg.fake_tensor) and arg.source]
    result = original(self, gm, *args, **kwargs)
    by_inductor = bool(record.current().stack_traces)
    if by_inductor or self.tracing_context.fw_metadata is not None:
        for _, rule in GUARDS:
            rule(Compiled(self.root_tx.f_code, calls, inputs, by_inductor))
    return result


def depend_on_offset(
    patch: str, graph: Compiled, arg: Any, op: object, for_good: bool = False
) -> None:
    """As with sizes: a guard at first, and once that has failed, a symbol for every offset."""
    offset = arg.fake_tensor.storage_offset()
    if isinstance(offset, int):
        if not for_good:
            _guarded[graph.code] = {arg.source: offset, **_guarded.get(graph.code, {})}
        guard = TensorPropertySource(arg.source, TensorProperty.STORAGE_OFFSET)
        install_guard(guard.make_guard(GuardBuilder.EQUALS_MATCH))
    how = "is guarded on" if isinstance(offset, int) else "is computed at run time from"
    record.note(patch, op, f"{how} the storage offset of its input")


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


def _hook(edit: Edit) -> None:
    edit.register(FAKE, _mark_writes)
    edit.need(OutputGraph, "graphargs")
    edit.need(OutputGraph, "root_tx", "tracing_context")
    edit.need(TracingContext, "fw_metadata")
    edit.wrap(OutputGraph, "call_user_compiler", _compile)
    edit.wrap(ShapeEnv, "create_symbol", _create_symbol)


GUARDS = Rules[Callable[[Compiled], None]](_hook)
