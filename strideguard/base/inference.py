"""A trace that fails inside a graph's `inference_mode` block leaves the thread in that mode."""

from __future__ import annotations

from typing import Any

from torch.autograd import grad_mode
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import PropagateUnbackedSymInts

from .edit import Edit, Function


def starts_a_block(node: Node) -> bool:
    return node.target is grad_mode._enter_inference_mode


def _run(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(self, *args, **kwargs)
    except BaseException:
        for node in filter(starts_a_block, reversed(self.env)):  # those that have ended are gone
            self.env[node].__exit__(None, None, None)
        raise


def end_blocks_on_errors(edit: Edit) -> None:
    edit.need(grad_mode, "_enter_inference_mode")
    edit.wrap(PropagateUnbackedSymInts, "run", _run)
