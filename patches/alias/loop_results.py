"""With the C++ wrapper, a loop that carries one part of a tensor and updates another fails.

The wrapper takes a carry for an updated one if it lies in the same buffer, and raises "while_loop
has unused non-mutated outputs". Here each carry that has a result of its own gets that.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._inductor import ir
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

from ...base import record
from ...base.edit import Edit, Function
from .. import torch_version
from .._infra.demo import Demo, rand


def _names(original: Function, while_loop: Any) -> list[str]:
    updated = {name for each in while_loop.mutation_outputs for name in each.get_mutation_names()}
    carries = [each.get_name() for each in while_loop.carried_inputs]
    if len(while_loop.outputs) < len(carries) or updated.isdisjoint(carries):
        return original(while_loop)
    node = next(iter(while_loop.origins), "a loop")
    record.note("alias.loop_results", node, "keeps its carry apart from what it updates")
    return [each.get_name() for each in while_loop.outputs]


def install(edit: Edit) -> None:
    edit.need(ir.WhileLoop, "mutation_outputs", "carried_inputs", "outputs")
    edit.wrap(CppWrapperCpu, "_get_while_loop_carried_output_names", _names)


SYMPTOM = "crash: while_loop has unused non-mutated outputs"


def demo(device: str) -> Demo:
    updates = torch_version() >= (2, 13)  # before, a loop's operands may not change or overlap

    def fn(pool: Tensor) -> Tensor:
        left, right = pool[:3], pool[3:] if updates else pool[3:] + 1

        def step(n: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
            return n + 1, total + (right.mul_(2) if updates else right)

        start = torch.zeros((), dtype=torch.long, device=pool.device)
        if not torch.compiler.is_compiling():  # the loop would trace in eager too
            return step(*step(start, left))[1]
        with torch.no_grad():
            return torch.while_loop(lambda n, total: n < 2, step, (start, left))[1]

    return Demo(fn, [(rand(device, 6),)], config={"cpp_wrapper": True})
