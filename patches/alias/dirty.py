"""An autograd function that updates an input, and says so by `mark_dirty`, loses its backward.

Its forward runs without gradients, so AOTAutograd takes the update for one that autograd does not
see, and differentiates by the input's new value. Here the update is made known again afterwards.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Interpreter, Node
from torch.utils._pytree import tree_leaves

from ...base import record
from ...base.edit import Edit
from .._analysis.updates import set_value, value_of
from .._hooks.dynamo import CAPTURED, Captured, written_by
from .._hooks.interpreter import AROUND, Run
from .._infra.demo import Demo, rand
from ._sharing import storage_of

_DIRTY = "strideguard_dirty"  # in a node's meta: which of its results


def _mark(graph: Captured) -> None:
    for _, node in graph.calls:
        if dirty := node.kwargs.get("dirty_idx"):
            given = {storage_of(arg.fake_tensor) for arg in graph.inputs}
            if not given.isdisjoint(map(storage_of, written_by(node))):
                node.meta[_DIRTY] = dirty
                record.note("alias.dirty", node, "passes its gradient to the input that it updates")


def _count_updates(interpreter: Interpreter, node: Node, run: Run) -> Any:
    result = run()
    for n in node.meta.get(_DIRTY, ()):
        if isinstance(tensor := tree_leaves(result)[n], FunctionalTensor):
            set_value(tensor, value_of(tensor))
    return result


def install(edit: Edit) -> None:
    edit.register(CAPTURED, _mark)
    edit.register(AROUND, _count_updates)


SYMPTOM = "wrong numbers"


class _Doubles(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        x.mul_(2)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * 2


def demo(device: str) -> Demo:
    return Demo(lambda x: _Doubles.apply(x).sin(), [(rand(device, 4, grad=True) + 1,)])
