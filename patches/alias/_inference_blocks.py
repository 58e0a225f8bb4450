"""A part may end in `no_grad`, which the next part enters again, but not in `inference_mode`."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import grad_mode
from torch.fx import GraphModule


def as_grad_modes(gm: GraphModule) -> None:
    """Rewrites each `inference_mode` block as the grad mode that it amounts to."""
    states: list[tuple[Any, Any]] = [(False, torch.is_grad_enabled())]  # inference, grad
    for node in gm.graph.nodes:
        if node.target is grad_mode._enter_inference_mode:
            states.append((node.args[0], not node.args[0]))
        elif node.target is grad_mode._exit_inference_mode:
            states.pop()
        elif node.target is torch._C._set_grad_enabled:
            states[-1] = states[-1][0], node.args[0]
        else:
            continue
        inference, grad = states[-1]
        node.target, node.args = torch._C._set_grad_enabled, (grad and not inference,)
