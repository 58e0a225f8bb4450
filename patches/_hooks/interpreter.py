"""Lets rules see each call of the program as AOTAutograd traces it, and make calls of their own.

This is above autograd, which records those calls too. Tensors are functional ones, so they know
their aliases and whether they have been updated.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Interpreter, Node
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts
from torch.utils._python_dispatch import _detect_infra_mode

from ...base.edit import Edit, Function, Rules

Run = Callable[[], Any]


def _run_node(original: Function, self: Any, n: Node) -> Any:
    if _detect_infra_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is None:
        return original(self, n)
    run = partial(original, self, n)
    for _, rule in AROUND:
        run = partial(rule, self, n, run)
    return run()


def run_with(interpreter: Interpreter, values: dict[Node, Any], run: Run) -> Any:
    """Run a node on other values for some of its inputs."""
    own = {node: interpreter.env[node] for node in values}
    interpreter.env.update(values)
    try:
        return run()
    finally:
        interpreter.env.update(own)


def _hook(edit: Edit) -> None:
    edit.need(PropagateUnbackedSymInts, "env")
    edit.wrap(PropagateUnbackedSymInts, "run_node", _run_node)


# A rule calls what runs the node, and returns the node's value.
AROUND = Rules[Callable[[Interpreter, Node, Run], Any]](_hook)
