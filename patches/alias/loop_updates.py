"""What a loop's test or body does to a tensor that it closes over is lost, or read too early.

Inductor knows only of the body's updates to the carries. Here it is told of the others too.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor.virtualized import V

from ...base import record
from ...base.edit import Edit, Function
from .. import torch_version
from .._infra.demo import Demo, rand
from . import loop_results
from ._graphs import input_writes


def _updated(subgraph: Any) -> set[int]:
    graph = subgraph.graph_module.graph
    written = {write.args[0] for write in input_writes(graph)}
    return {n for n, node in enumerate(graph.find_nodes(op="placeholder")) if node in written}


def _create(
    original: Function,
    cls: Any,
    cond_fn: Any,
    body_fn: Any,
    carried_inputs: Any,
    additional_inputs: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    places = (n - len(carried_inputs) for n in sorted(_updated(cond_fn) | _updated(body_fn)))
    updated = [n for n in places if n >= 0]
    for n in updated:
        additional_inputs[n].realize()
        V.graph.mark_buffer_mutated(additional_inputs[n].get_name())
    results = original(cls, cond_fn, body_fn, carried_inputs, additional_inputs, *args, **kwargs)
    for n in updated:
        loop = next(op for op in reversed(V.graph.operations) if isinstance(op, ir.WhileLoop))
        given = loop.additional_inputs[n]
        loop.mutation_outputs.append(ir.MutationOutput(given.get_layout(), given, loop))
        record.note("alias.loop_updates", V.graph.current_node, "updates what it closes over")
    return results


def install(edit: Edit) -> None:
    edit.need(ir, "MutationOutput")
    edit.need(ir.WhileLoop, "additional_inputs", "mutation_outputs")
    edit.wrap(ir.WhileLoop, "create", _create)
    loop_results.install(edit)  # its fault shows as soon as Inductor knows of these updates


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    updates = torch_version() >= (2, 13)  # before, a loop may update nothing

    def fn(visits: Tensor) -> tuple[Tensor, Tensor]:
        visits.add_(10)

        def more(n: Tensor) -> Tensor:
            if updates:
                visits.add_(1)
            return n < 2

        n = torch.zeros((), dtype=torch.long, device=visits.device)
        if torch.compiler.is_compiling():  # the loop would trace in eager too
            with torch.no_grad():
                return torch.while_loop(more, lambda n: (n + 1,), (n,))[0], visits.clone()
        while more(n):
            n = n + 1
        return n, visits.clone()

    return Demo(fn, [(rand(device, 3),)])
