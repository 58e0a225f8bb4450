"""The layouts that a node's arguments have in eager, in the trace, and in compiled code."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch._inductor import ir
from torch._inductor.compile_fx import compile_fx
from torch._inductor.graph import GraphLowering
from torch._ops import OpOverload
from torch.fx import GraphModule, Node

from ..base.edit import Edit, Function
from ..base.layouts import is_strided
from ..base.operators import is_custom, named_arguments
from ..compare import fakes
from ..graphs.captured import value_of
from ..patches._lowering.force import expr
from ..patches._lowering.order import guess
from ..process import torch_errors
from ..process.dynamo_state import really_eager
from ..process.errors import Unchecked, discarding_errors
from ..replay.first_run import FirstRun
from ..replay.observer import Observer
from ..replay.setting import Setting
from ..report.report import Fault
from ..tensors.calls import Call
from ..tensors.copies import copied
from ..tensors.layout import Layout
from ..tensors.trees import named_tensors, tensors
from .trial import trial


def _argument_layouts(op: Any, args: Any, kwargs: Any) -> dict[str, Layout]:
    named = named_arguments(op, args, kwargs).items()
    return {n: Layout.of(t) for k, v in named for n, t in named_tensors(v, k) if is_strided(t)}


class Layouts(NamedTuple):
    eager: Layout
    traced: Layout | None


class OpCall(NamedTuple):
    op: OpOverload
    arguments: dict[str, Layout]


class EagerSteps(torch.fx.Interpreter):
    """Runs a graph eagerly, and keeps for each node, by name, what its ops were seen to do."""

    def __init__(self, gm: GraphModule, call: Call) -> None:
        super().__init__(gm)
        self.layouts: dict[str, Layouts] = {}
        self.ops: dict[str, OpCall] = {}  # the last of each node
        self.wrong_fakes: dict[str, Fault] = {}
        inputs = copied(call[0])
        self._watch = FirstRun(tensors(inputs), builtins_too=True)
        with discarding_errors("a graph's run in eager"), really_eager():
            self.run(*inputs)

    def op_of(self, node: Node) -> OpOverload | None:
        return self.ops[node.name].op if node.name in self.ops else None

    def run_node(self, n: Node) -> Any:
        def on_call(op: Any, args: Any, kwargs: Any) -> Any:
            if not is_custom(self.op_of(n)) and "detach" not in op.name():
                self.ops[n.name] = OpCall(op, _argument_layouts(op, args, kwargs))
            return self._watch(op, args, kwargs)

        known = len(self._watch.wrong_fakes)
        with Observer(on_call):
            result = super().run_node(n)
        if self._watch.wrong_fakes[known:]:
            self.wrong_fakes[n.name] = self._watch.wrong_fakes[known]
        if is_strided(result) and is_strided(value_of(n)):
            traced = fakes.layout_of_fake(value_of(n), result)
            self.layouts[n.name] = Layouts(Layout.of(result), traced)
        return result


def _stored_layout(x: Any, eager: Layout) -> Layout | None:
    """Returns the layout of an IR node, or, for a view that is not in memory, of what it is a view
    of.
    """
    known = dict(zip(x.get_size(), eager.size, strict=False))
    while isinstance(x, (ir.TensorBox, ir.BaseView)) and not ir.is_storage_and_layout(x):
        x = x.data
    if not ir.is_storage_and_layout(x):
        return None
    layout = x.get_layout()
    parts = (layout.size, layout.stride, [layout.offset])
    size, stride, offset = (tuple(guess(expr(n).subs(known)) for n in part) for part in parts)
    return Layout(size, stride, *offset)


def compiled_arguments(
    gm: GraphModule, calls: list[Call], setting: Setting, op: Any, eager: dict[str, Layout]
) -> dict[str, Layout]:
    """Returns the layouts of the arguments at the last call of `op`, which eager gave `eager`."""
    seen: list[dict[str, Layout]] = []
    name = getattr(op, "overloadpacket", op)

    def on_call(called: Any, args: Any, kwargs: Any) -> Any:
        if called is op:
            seen.append(_argument_layouts(op, args, kwargs))
        return called(*args, **kwargs)

    def backend(graph: GraphModule, inputs: Any) -> Callable[..., Any]:
        compiled = compile_fx(graph, inputs)

        def run(*args: Any) -> Any:
            with Observer(on_call):
                return compiled(*args)

        return run

    def run_node(original: Function, self: Any, n: Node) -> Any:
        operands = [self.env[a] for a in n.all_input_nodes if is_strided(a.meta.get("val"))]
        try:
            return original(self, n)
        finally:
            if getattr(n.target, "overloadpacket", n.target) is name and not is_custom(op):
                pairs = zip(eager.items(), operands, strict=False)
                found = {key: _stored_layout(x, layout) for (key, layout), x in pairs}
                seen.append({key: layout for key, layout in found.items() if layout})

    edit = Edit()
    edit.wrap(GraphLowering, "run_node", run_node)
    with suppress(Unchecked), edit:
        trial(gm, calls, setting, backend=backend)
    return seen[-1] if seen else {}


def from_assertion(error: Exception | None, eager: Layout) -> Layout | None:
    """Returns the real layout, as far as torch's stride assertion gives it."""
    found = torch_errors.real_strides(error)
    if not found or max(found) >= len(eager.stride):
        return None
    return Layout(eager.size, tuple(found.get(dim, s) for dim, s in enumerate(eager.stride)))
