"""A write through a view that `t_` or `unsqueeze_` has changed gets a wrong gradient.

While it is traced, autograd finds a view in its base by repeating the ops that first made it, and
misses the later ones. Here such an op makes a new view, which takes the place of the old.
"""

from __future__ import annotations

from torch import Tensor
from torch.fx import Node

from ...base import record
from ...base.edit import Edit
from ...base.layouts import is_strided
from .._hooks.dynamo import CAPTURED, Captured, is_written
from .._infra.demo import Demo, rand

_TURNS = ("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_")


def _names_of(view: Tensor, at: Node) -> list[Node]:
    """The earlier nodes that stand for this very tensor."""
    return [n for n in at.graph.nodes if n < at and n.meta.get("example_value") is view]


def _make_new_views(graph: Captured) -> None:
    for name, node in graph.calls:
        view = node.meta.get("example_value")
        if not (name in _TURNS and node.op == "call_method" and is_strided(view)):
            continue
        if not (view._base is not None and view._base.requires_grad and is_written(view)):
            continue
        names = _names_of(view, node)
        if any(not each.op.startswith("call") for each in names):
            continue  # the caller has it
        record.note("view.turned", node, "makes a new view, for the gradient of a write")
        node.target = name.removesuffix("_")
        for each in names:
            for user in [user for user in each.users if user > node]:
                user.replace_input_with(each, node)
        if (module := node.graph.owning_module) is not None:
            module.recompile()


def install(edit: Edit) -> None:
    edit.register(CAPTURED, _make_new_views)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor, y: Tensor) -> Tensor:
        base = x + 1
        base[:].t_().add_(y)
        return base.cumsum(0).square()

    return Demo(fn, [(rand(device, 3, 3), rand(device, 3, 3, grad=True))])
