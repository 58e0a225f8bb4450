"""Lets rules see each graph of Dynamo's before a backend does, and add guards afterwards."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._dynamo.symbolic_convert import tls
from torch._dynamo.utils import ExactWeakKeyDictionary, get_current_node
from torch._guards import CompileContext, TracingContext
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._pytree import tree_leaves

from ...base import record
from ...base.edit import Edit, Function, Rules
from ...base.layouts import is_strided, stored
from ...base.operators import written_arguments, written_values
from .._analysis.subgraphs import bodies_of
from .._analysis.traits import Trait, named_has
from .fakes import FAKE
from .op_rules import OpRule

_WRITTEN = "strideguard_written"
# For each function, the inputs that a graph of it is guarded on, with the offset that it wants.
_guarded = ExactWeakKeyDictionary()


class Captured(NamedTuple):
    gm: GraphModule
    code: CodeType
    calls: list[tuple[str, Node]]
    inputs: list[Any]  # Dynamo's GraphArgs, of those that are tensors
    may_break: bool
    wrappers: list[Callable[[Function], Function]]  # for the result, if it comes from AOTAutograd
    by_inductor: bool = False  # known once it is compiled


def calls_in(gm: GraphModule) -> Iterator[tuple[str, Node]]:
    """Each call, a subgraph's too, after the name of what it calls."""
    for module in gm.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            if node.op.startswith("call"):
                yield getattr(node.target, "__name__", str(node.target)), node


def is_written(fake: torch.Tensor) -> bool:
    return any(hasattr(x.untyped_storage(), _WRITTEN) for x in stored([fake]))


def written_by(node: Node) -> list[torch.Tensor]:
    """The fakes that a node updates, in a subgraph too. A Triton kernel may update all of its."""
    given = node.all_input_nodes
    if getattr(node.target, "__name__", None) == "triton_kernel_wrapper_mutation":
        return [value for each in given for value in values_of(each)]
    inner = (n for body in bodies_of(node) for n in body.graph.nodes)
    return [*node.meta.get(_WRITTEN, ()), *(fake for n in inner for fake in written_by(n))]


def values_of(node: Node) -> list[torch.Tensor]:
    """The fakes of its results, as far as they have a storage."""
    return stored(tree_leaves(node.meta.get("example_value")))


def storages_under(node: Node) -> set[int]:
    return {value.untyped_storage()._cdata for value in values_of(node)}


def scatters_under(calls: list[tuple[str, Node]], users: Iterable[Node]) -> dict[Node, Node]:
    """The ops that copy a whole storage which one of these calls is handed, each with that call."""
    seen = {s: user for user in users for n in user.all_input_nodes for s in storages_under(n)}
    found: dict[Node, Node] = {}
    for name, node in reversed(calls) if seen else ():
        copies = named_has(name, Trait.COPIES_STORAGE)
        for each in seen.keys() & storages_under(node) if copies else ():
            found[node] = seen[each]
            seen |= dict.fromkeys(storages_under(node.all_input_nodes[0]), seen[each])
    return found


def _writes_elements(op: Any) -> bool:
    is_op = isinstance(op, OpOverload)
    return is_op and bool(written_arguments(op)) and torch.Tag.inplace_view not in op.tags


def _mark_writes(mode: Any, op: Any, args: Any, kwargs: Any) -> Any:
    """A fake's version does not tell: making one that shares a storage counts as an update."""
    for tensor in written_values(op, args, kwargs):
        if is_strided(tensor) and torch._C._has_storage(tensor):
            setattr(tensor.untyped_storage(), _WRITTEN, True)
            if (node := get_current_node()) is not None:
                node.meta.setdefault(_WRITTEN, []).append(tensor)
    return NotImplemented


def _compile(original: Function, self: Any, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    if not all("grapharg" in node.meta for node in self.placeholders):
        return original(self, gm, *args, **kwargs)  # again at run time, for `specialize_on`
    tx = self.root_tx
    inputs = [arg for arg in self.graphargs if is_strided(arg.fake_tensor) and arg.source]
    may_break = not (tx.one_graph or tx.error_on_graph_break)
    graph = Captured(gm, tx.f_code, list(calls_in(gm)), inputs, may_break, [])
    guards = [rule(graph) for _, rule in CAPTURED]
    try:
        result = original(self, gm, *args, **kwargs)
        by_inductor = bool(record.current().stack_traces)
        if by_inductor or self.tracing_context.fw_metadata is not None:
            for guard in filter(None, guards):
                guard(graph._replace(by_inductor=by_inductor))
            for wrapper in graph.wrappers:
                result = wrapper(result)
    finally:
        for _, node in graph.calls:
            node.meta.pop(_WRITTEN, None)
    return result


def depend_on_offset(patch: str, graph: Captured, arg: Any, op: object) -> None:
    """As with sizes: a guard at first, and once that has failed, a symbol for every offset."""
    offset = arg.fake_tensor.storage_offset()
    if isinstance(offset, int):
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
    edit.register(FAKE, OpRule(_writes_elements, _mark_writes))
    edit.need(OutputGraph, "graphargs", "placeholders")
    edit.need(OutputGraph, "root_tx", "tracing_context")
    edit.need(TracingContext, "fw_metadata")
    edit.wrap(OutputGraph, "call_user_compiler", _compile)
    edit.wrap(ShapeEnv, "create_symbol", _create_symbol)


Guard = Callable[[Captured], None] | None
# A rule may return what is to add guards, if the graph turns out to go through AOTAutograd.
CAPTURED = Rules[Callable[[Captured], Guard]](_hook)
