"""The graphs that Dynamo captures, as programs that can be cut short and compiled again."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from ..base import lines
from ..base.examples import is_unbacked
from ..base.operators import is_custom_namespace
from ..tensors.calls import Call
from ..tensors.copies import Copier
from ..tensors.trees import map_tensors

# A graph that is cut short still has to leave the modes that it has entered.
_MODE_SWITCHES = ("_autocast", "_set_grad_enabled", "_inference_mode")
_OWN_MODULES = ("torch", "_operator", "builtins", "math")
_UNSEEN_WRITES = re.compile(r"triton_kernel|data_attr|\bset_$|setattr|resize")
_IN_PLACE = re.compile(r"[^_]_(\.\w+)?$")
ORIGIN = "strideguard_origin"  # a key among a node's annotations
_FIRST_PART = 24  # steps


def value_of(node: Node) -> Any:
    """Returns the node's fake result, as Dynamo or `make_fx` has left it."""
    return node.meta.get("example_value", node.meta.get("val"))


def is_opaque(target: Any) -> bool:
    """Whether it is code of the user's or of a library."""
    if isinstance(target, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return is_custom_namespace(str(target).partition(".")[0])
    module = getattr(target, "__module__", None) or "torch"
    return not isinstance(target, str) and module.partition(".")[0] not in _OWN_MODULES


def is_written(fake: Any) -> bool:
    """Whether the traced program may have updated this value, or a view of it, in place."""
    return isinstance(fake, torch.Tensor) and (fake.is_inference() or fake._version > 0)


def may_write_unseen(node: Node) -> bool:
    """Whether this call can write to a tensor without raising its version."""
    is_data = node.target is getattr and node.args[1] == "data"
    name = name_of(node)
    target = node.args[0] if node.args and _IN_PLACE.search(name) else node.kwargs.get("out")
    is_of_a_list = isinstance(target, (list, tuple))  # as the `_foreach` ops are
    # The fakes of `make_fx` are snapshots, which no later write reaches.
    is_mutable = isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
    if is_mutable and "example_value" not in node.meta:
        return True
    return is_data or is_of_a_list or is_opaque(node.target) or bool(_UNSEEN_WRITES.search(name))


def name_of(node: Node) -> str:
    if isinstance(node.target, (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)):
        return str(node.target)
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return f"Tensor.{name}" if node.op == "call_method" else name


def origin_of(node: Node) -> str:
    """Returns the name of what it calls, or of the call that it was traced from."""
    return node.meta.get("custom", {}).get(ORIGIN) or name_of(node)


def source_of(node: Node) -> str | None:
    return lines.in_text(node.meta.get("stack_trace"))


def returned(gm: GraphModule, name: str | None) -> Node | None:
    """Returns the node that is this output of the graph."""
    position = re.match(r"output\[(\d+)\]", name or "")
    node = tree_leaves(gm.graph.output_node().args[0])[int(position[1])] if position else None
    return node if isinstance(node, Node) else None


def copy_of(graph: Graph) -> Graph:
    """Returns a graph of the same nodes, which belongs to no module yet."""
    copy = Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def is_mode_switch(node: Node) -> bool:
    return node.op.startswith("call") and name_of(node).endswith(_MODE_SWITCHES)


def fill_in_values(gm: GraphModule, inputs: Sequence[Any]) -> None:
    """Gives each node its fake result, by a run of the graph on fakes of these inputs."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv  # which imports sympy

    mode = detect_fake_mode(tuple(inputs)) or FakeTensorMode(
        allow_non_fake_inputs=True, shape_env=ShapeEnv(), static_shapes=True
    )

    def fake(value: Any) -> Any:
        is_real = isinstance(value, torch.Tensor) and not is_fake(value)
        return mode.from_tensor(value) if is_real else value

    class Run(torch.fx.Interpreter):
        def run_node(self, n: Node) -> Any:
            result = n.meta["example_value"] = fake(super().run_node(n))
            return result

    with mode, enable_python_dispatcher():
        Run(gm).run(*inputs)


def _size_of(symbol: Any, placeholders: list[Node]) -> tuple[Node, int] | None:
    for node in placeholders:
        for dim, n in enumerate(getattr(value_of(node), "shape", ())):
            if isinstance(n, torch.SymInt) and n.node.expr == symbol.node.expr:
                return node, dim
    return None


@dataclass
class Captured:
    """A private copy of a graph, and calls of it."""

    gm: GraphModule
    positions: list[int]  # of the original's inputs, those that the copy takes
    calls: list[Call] = field(default_factory=list)
    grad: bool = True
    lifted: list[torch.Tensor] = field(default_factory=list)  # its last inputs

    @classmethod
    def of(cls, gm: GraphModule, lift: Sequence[Node] = ()) -> Captured:
        """Copies a graph. Inputs that are only the sizes of other inputs become calls of `.size()`.

        The attributes to `lift` become inputs.
        """
        graph, copies = Graph(), {}
        inputs = gm.graph.find_nodes(op="placeholder")
        symbols = [node for node in inputs if isinstance(value_of(node), torch.SymInt)]
        sizes = {node: size for node in symbols if (size := _size_of(value_of(node), inputs))}
        for node in inputs:
            if node not in sizes:
                copies[node] = graph.node_copy(node)
                copies[node].type = None
        for node in lift:
            copies[node] = graph.placeholder(node.name)
            copies[node].meta = dict(node.meta)
        for node, (tensor, dim) in sizes.items():
            copies[node] = graph.call_method("size", (copies[tensor], dim))
        graph.output(graph.graph_copy(gm.graph, copies))
        positions = [n for n, node in enumerate(inputs) if node not in sizes]
        lifted = [attrgetter(str(node.target))(gm) for node in lift]
        return cls(GraphModule(gm, graph), positions, lifted=lifted)

    def inputs_for(self, args: Sequence[Any]) -> list[Any]:
        """Returns the copy's inputs, for a call of the original."""
        return [*(args[position] for position in self.positions), *self.lifted]

    def keep(self, given: Sequence[Any], lent: Collection[int] = ()) -> None:
        """Keeps a copy of a call, with the same sizes dynamic as in the original graph.

        The storages whose ids are `lent` are not copied.
        """
        inputs = map_tensors(Copier(lent=lent).expecting(tuple(given)), tuple(given))
        for node, tensor in zip(self.gm.graph.find_nodes(op="placeholder"), inputs, strict=True):
            for dim, n in enumerate(getattr(value_of(node), "shape", ())):
                if is_unbacked([n]):
                    torch._dynamo.decorators.mark_unbacked(tensor, dim)
                elif isinstance(n, torch.SymInt):
                    torch._dynamo.maybe_mark_dynamic(tensor, dim)
        self.calls.append((inputs, {}))
        self.grad = torch.is_grad_enabled()

    @property
    def steps(self) -> list[Node]:
        """The nodes that work on tensors."""

        def on_tensors(node: Node) -> bool:
            values = tree_leaves(value_of(node))
            if any(isinstance(value, torch.Tensor) for value in values):
                return True
            reads = any(isinstance(value_of(n), torch.Tensor) for n in node.all_input_nodes)
            return reads and not node.users  # called for what it writes

        return [n for n in self.gm.graph.nodes if n.op.startswith("call") and on_tensors(n)]

    def parts(self) -> Iterator[tuple[int, GraphModule]]:
        """Yields ever longer beginnings, short of the whole, each with the position of its last
        step.

        They compile quickly, and a model repeats its first layer.
        """
        steps, last = self.steps, _FIRST_PART
        while last < len(steps) - 1:
            yield last, self.up_to(steps[last])
            last *= 4

    def up_to(self, last: Node, read: bool = True) -> GraphModule:
        """Returns the graph as far as `last`.

        It returns what the rest would use, and `last` at the end.

        With `read`, a kernel reads `last` first: as an output, it would be held to eager's strides.
        """
        nodes = [node for node in self.gm.graph.nodes if node.op != "output"]
        head = nodes[: nodes.index(last) + 1]
        inside = set(head)
        live = [
            node
            for node in head
            if node.op != "placeholder" and (node is last or not inside.issuperset(node.users))
            if isinstance(value_of(node), (torch.Tensor, tuple, list))
        ]
        graph = Graph()
        copies: dict[Node, Node] = {}
        for node in nodes:
            if node in inside or is_mode_switch(node):
                copies[node] = graph.node_copy(node, copies.__getitem__)
        if read and isinstance(value := value_of(last), torch.Tensor):
            copies[last] = graph.call_function(torch.flip, (copies[last], list(range(value.dim()))))
        graph.output(tuple(copies[node] for node in live))
        return GraphModule(self.gm, graph)
