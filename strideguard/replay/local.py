"""A graph on plain tensors that needs no other rank, which can be compiled and run anywhere."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, traceback
from torch.fx.experimental.proxy_tensor import make_fx

from ..graphs.captured import ORIGIN, Captured, fill_in_values, name_of
from ..tensors.copies import copied
from ..tensors.subclasses import map_parts, parts
from .collectives import standing_in


class _Annotating(torch.fx.Interpreter):
    def run_node(self, n: Node) -> Any:
        origin = name_of(n) if n.op.startswith("call") else ""
        with self._set_current_node(n), traceback.annotate({ORIGIN: origin}):
            return getattr(self, n.op)(n.target, *self.fetch_args_kwargs_from_env(n))


def _without_detach(gm: GraphModule) -> None:
    """Wrappers detach their parts and have gradients of their own. Here the parts have those."""
    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.replace_all_uses_with(node.args[0])
        gm.graph.erase_node(node)
    gm.graph.eliminate_dead_code()
    gm.recompile()


def localised(gm: GraphModule, inputs: Sequence[Any]) -> tuple[Captured, list[Tensor]]:
    """Traces the ATen ops on the parts of wrappers, with stand-ins for collectives.

    Returns that graph, in which each node has its line, and its inputs.
    """
    given = [value for value in inputs if isinstance(value, Tensor)]
    trained = [t.requires_grad and p.is_floating_point() for t in given for p in parts(t)]
    plain = [part.detach() for part in parts(given)]

    def on_parts(*flat: Tensor) -> tuple[Tensor, ...]:
        each = iter(flat)
        args = [map_parts(lambda _: next(each), v) if isinstance(v, Tensor) else v for v in inputs]
        with standing_in():
            return tuple(parts(_Annotating(gm).run(*args)))

    with traceback.preserve_node_meta(), torch.no_grad():
        local = make_fx(on_parts)(*copied(plain))
    _without_detach(local)
    plain = [part.requires_grad_(grad) for part, grad in zip(plain, trained, strict=True)]
    fill_in_values(local, plain)
    return Captured.of(local), plain
