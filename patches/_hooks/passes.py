"""Lets rules look at a graph before Inductor's passes change it, and repair it afterwards.

A rule is given each graph, a subgraph too, and returns what is to be called after the passes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._inductor import compile_fx
from torch._inductor.fx_passes import reinplace
from torch.fx import Graph, GraphModule

from ...base.edit import Edit, Function, Rules

Repair = Callable[[], object] | None
Rule = Callable[[Graph], Repair]


def _around(rules: Rules[Rule], graph: Graph, passes: Callable[[], Any]) -> Any:
    repairs = [rule(graph) for _, rule in rules]
    result = passes()
    # A pass may hand back another module than it was given.
    is_same = not isinstance(result, GraphModule) or result.graph is graph
    if any([repair() for repair in repairs if repair and is_same]) and graph.owning_module:
        graph.owning_module.recompile()
    return result


def _joint(original: Function, graph: GraphModule, *args: Any, **kwargs: Any) -> Any:
    return _around(JOINT, graph.graph, lambda: original(graph, *args, **kwargs))


def _post_grad(original: Function, gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
    return _around(POST_GRAD, gm.graph, lambda: original(gm, *args, **kwargs))


def _reinplace(original: Function, graph: Graph, *args: Any, **kwargs: Any) -> Any:
    return _around(REINPLACE, graph, lambda: original(graph, *args, **kwargs))


def _hook(owner: Any, name: str, wrapper: Function) -> Callable[[Edit], None]:
    return lambda edit: edit.wrap(owner, name, wrapper)


JOINT = Rules[Rule](_hook(compile_fx, "joint_graph_passes", _joint))
POST_GRAD = Rules[Rule](_hook(compile_fx, "post_grad_passes", _post_grad))
# The last of the post-grad passes, which turns pure ops into in-place ones.
REINPLACE = Rules[Rule](_hook(reinplace, "reinplace_inplaceable_ops_core", _reinplace))
