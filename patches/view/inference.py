"""A view fails to trace in an `inference_mode` block, if its base comes from outside the block.

In eager such a view is a normal tensor, and shares its base's version counter. The trace makes an
inference tensor of it, which has none. Compiled code returns normal tensors anyway, so here the
block is traced with those, and otherwise as the mode has it: without autograd.

https://github.com/pytorch/pytorch/pull/181106
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.fx import Interpreter, Node

from ...base import record
from ...base.edit import Edit
from ...base.inference import end_blocks_on_errors, starts_a_block
from .._hooks.interpreter import AROUND, Run
from .._infra.demo import Demo, rand


def _with_normal_tensors(interpreter: Interpreter, node: Node, run: Run) -> Any:
    """The graph ends the block by `__exit__` on what this returns."""
    if not (starts_a_block(node) and node.args[0]) or torch.is_inference_mode_enabled():
        return run()
    record.note("view.inference", "inference_mode", "is traced with normal tensors", at=node)
    block = ExitStack()
    block.push(run())
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    block.enter_context(torch.inference_mode(False))  # which switches autograd on again
    block.enter_context(torch.no_grad())
    block.enter_context(torch._C._ForceDispatchKeyGuard(*keys))
    return block


def install(edit: Edit) -> None:
    end_blocks_on_errors(edit)
    edit.need(torch._C, "_ForceDispatchKeyGuard")
    edit.register(AROUND, _with_normal_tensors)


SYMPTOM = "crash: Cannot set version_counter for inference tensor | weakref at ...UntypedStorage"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        with torch.inference_mode():
            return x.t()[1:] * 2

    return Demo(fn, [(rand(device, 3, 4),)])
