"""The layouts that a node's arguments have in eager, in the trace, and in compiled code."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.compile_fx import compile_fx
from torch._inductor.graph import GraphLowering
from torch.fx import GraphModule, Node

from ...base.edit import Edit, Function
from ...base.layouts import is_strided
from ...base.operators import is_custom, named_arguments
from ...patches._lowering.force import expr
from ...patches._lowering.order import guess
from ..core import fakes
from ..core.calls import Call
from ..core.copies import copied
from ..core.dynamo_state import really_eager
from ..core.errors import Unchecked
from ..core.observer import Observer, Watch
from ..core.report import Fault, Layout
from ..core.trees import named_tensors, tensors
from .graphs import value_of
from .setting import Setting
from .trial import trial


def _argument_layouts(op: Any, args: Any, kwargs: Any) -> dict[str, Layout]:
    named = named_arguments(op, args, kwargs).items()
    return {n: Layout.of(t) for k, v in named for n, t in named_tensors(v, k) if is_strided(t)}


class EagerSteps(torch.fx.Interpreter):
    """Runs a graph eagerly, and keeps for each node, by name, what its ops were seen to do."""

    def __init__(self, gm: GraphModule, call: Call) -> None:
        super().__init__(gm)
        self.layouts: dict[str, tuple[Layout, Layout | None]] = {}  # eager and traced
        self.ops: dict[str, tuple[Any, dict[str, Layout]]] = {}  # the last op, and its arguments
        self.wrong_fakes: dict[str, Fault] = {}
        inputs = copied(call[0])
        self._watch = Watch(tensors(inputs), builtins_too=True)
        with suppress(Exception), really_eager():
            self.run(*inputs)

    def run_node(self, n: Node) -> Any:
        def on_call(op: Any, args: Any, kwargs: Any) -> Any:
            if not is_custom(self.ops.get(n.name, [None])[0]) and "detach" not in op.name():
                self.ops[n.name] = op, _argument_layouts(op, args, kwargs)
            return self._watch(op, args, kwargs)

        known = len(self._watch.wrong_fakes)
        with Observer(on_call):
            result = super().run_node(n)
        if self._watch.wrong_fakes[known:]:
            self.wrong_fakes[n.name] = self._watch.wrong_fakes[known]
        if is_strided(result) and is_strided(value_of(n)):
            self.layouts[n.name] = Layout.of(result), fakes.layout_of_fake(value_of(n), result)
        return result


def _stored_layout(x: Any, eager: Layout) -> Layout | None:
    """That of an IR node, or, for a view that is not in memory, that of what it is a view of."""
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
    """The layouts of the arguments at the last call of `op`, which eager gave `eager`."""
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

    spy = Edit()
    spy.wrap(GraphLowering, "run_node", run_node)
    with suppress(Unchecked), spy:
        trial(gm, calls, setting, backend=backend)
    return seen[-1] if seen else {}


def from_assertion(message: str, eager: Layout) -> Layout | None:
    """The real strides, as far as the message of torch's stride assertion gives them."""
    stride = list(eager.stride)
    found = re.findall(r"stride (\d+)==\d+ at dim=(\d+)", message)
    if not found or any(int(dim) >= len(stride) for _, dim in found):
        return None
    for value, dim in found:
        stride[int(dim)] = int(value)
    return Layout(eager.size, tuple(stride))
