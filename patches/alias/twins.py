"""A tensor and a view of all of it come back as one object, so `resize_` or `t_` changes both.

Inductor drops a view that changes nothing. Here the generated code makes it again.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.virtualized import V
from torch.fx import Graph
from torch.utils._pytree import tree_leaves

from ...base import record
from ...base.edit import Edit, Function
from .._analysis.aliases import NOW
from .._hooks.passes import JOINT
from .._infra.demo import Demo, rand
from ._graphs import is_input, is_tensor

_VIEWS = "strideguard_views"


def _remember(graph: Graph) -> None:
    """AOTAutograd itself makes the views of inputs again, and those that need a gradient."""
    output = graph.output_node()
    results = tree_leaves(output.args)
    output.meta[_VIEWS] = [
        results.index(node) if is_tensor(node) and not is_input(NOW.base(node)) else None
        for node in results
    ]


def _output_refs(original: Function, self: Any) -> list[str]:
    refs, output = original(self), V.graph.module.graph.output_node()
    firsts = output.meta.get(_VIEWS, ())
    if type(self) is not PythonWrapperCodegen or len(firsts) != len(refs):
        return refs
    twins = [n for n, ref in enumerate(refs) if firsts[n] not in (None, firsts[refs.index(ref)])]
    for n in twins:
        record.note("alias.twins", tree_leaves(output.args)[n], "is returned as two tensors")
    return [f"{ref}[...]" if n in twins else ref for n, ref in enumerate(refs)]


def install(edit: Edit) -> None:
    edit.register(JOINT, _remember)
    edit.wrap(PythonWrapperCodegen, "get_output_refs", _output_refs)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> tuple[Tensor, Tensor]:
        total = x * 2
        return total, total.view(3, 2)

    def caller(total: Tensor, view: Tensor) -> tuple[Tensor, Tensor]:
        return total, view.t_()

    return Demo(fn, [(rand(device, 3, 2),)], then=caller)
