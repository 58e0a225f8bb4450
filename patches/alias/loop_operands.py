"""A loop that closes over its own first state is refused: "might be aliasing the input".

Its body is traced for operands that share no memory. Here such a carry starts from a copy.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Interpreter, Node

from ...base import record
from ...base.edit import Edit
from .._hooks.interpreter import AROUND, Run
from .._infra.demo import Demo, rand
from ._sharing import storages_of


def _start_from_copies(interpreter: Interpreter, node: Node, run: Run) -> Any:
    if node.target is not torch.ops.higher_order.while_loop or node.kwargs.get(
        "mutated_arg_indices"
    ):
        return run()
    (test, body, carries, others), _ = interpreter.fetch_args_kwargs_from_env(node)
    seen = storages_of(others)
    starts = []
    for x in carries:
        starts.append(x if seen.isdisjoint(storages_of([x])) else x.clone())
        seen |= storages_of([x])
    if all(map(operator.is_, starts, carries)):
        return run()
    record.note("alias.loop_operands", node, "starts from a copy of what it closes over", True)
    given, node.args = node.args, (test, body, tuple(starts), others)
    try:
        return run()
    finally:
        node.args = given


def install(edit: Edit) -> None:
    edit.register(AROUND, _start_from_copies)


SYMPTOM = "crash: might be aliasing the input or the output"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():  # the loop would trace, and refuse, in eager too
            return x * x * x
        start = torch.zeros((), dtype=torch.long, device=x.device)
        return torch.while_loop(lambda n, y: n < 2, lambda n, y: (n + 1, y * x), (start, x))[1]

    return Demo(fn, [(rand(device, 3, 3),)])
