"""`torch.cond` fails a stride assertion, or reads its operands wrongly where that is off.

The branches are compiled for the strides in the graph, but nothing holds the operands to them,
so they arrive permuted or padded.

https://github.com/pytorch/pytorch/issues/169778
"""

from __future__ import annotations

from typing import Any

import torch

from .._hooks.lowering import pin_for
from .._infra.compat import control_flow_operands
from .._infra.demo import Demo, rand
from .._infra.edit import Edit


def install(edit: Edit) -> None:
    pin_for(
        edit,
        observes=lambda node, user: node in control_flow_operands(user),
        layout=lambda node: node.meta.get("val"),
    )


def demo(device: str) -> Demo:
    def fn(x: Any, flag: Any) -> Any:
        return torch.cond(flag, lambda y: y.sin(), lambda y: y.cos(), (x.t().contiguous(),))

    return Demo(fn, [(rand(device, 4, 6), torch.tensor(True, device=device))])
