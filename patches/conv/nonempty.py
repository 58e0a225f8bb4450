"""Norms, pools, attention and losses fail to trace on a data-dependent size that might be 0.

Each asks whether its input is empty, to take a short cut or to raise an error. Where the trace may
not break, as with `fullgraph=True` and in `torch.export`, it then fails. Here the op is traced for
an input that is not empty, and the compiled code asserts that.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._dynamo import utils
from torch._dynamo.symbolic_convert import InstructionTranslatorBase, tls

from ...base.edit import Edit, Function
from .._infra.demo import Demo, masks, rand
from ._emptiness import retried


def _run_node(
    original: Function, tracer: Any, node: Any, args: Any, kwargs: Any, nnmodule: Any
) -> Any:
    def call() -> Any:
        return original(tracer, node, args, kwargs, nnmodule)

    tx = getattr(tls, "current_tx", None)
    # After a graph break the op runs eagerly, and takes an empty input.
    if tx is None or not (tx.one_graph or tx.error_on_graph_break):
        return call()
    return retried(node, (args, kwargs), call)


def install(edit: Edit) -> None:
    edit.need(InstructionTranslatorBase, "one_graph", "error_on_graph_break")
    edit.wrap(utils, "run_node", _run_node)


SYMPTOM = "crash: Could not guard on data-dependent expression"


def demo(device: str) -> Demo:
    def fn(x: Tensor, keep: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
        return torch.nn.functional.batch_norm(x[..., keep], mean, variance)

    x, statistics = rand(device, 2, 4, 8), (rand(device, 4), rand(device, 4).exp())
    return Demo(fn, [(x, keep, *statistics) for keep in masks(device, 8, 5, 3)])
