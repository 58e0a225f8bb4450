"""A view as a complex type, or as one of another width, raises "stride must be 1".

Such a view needs the last dimension to be innermost, as it was in eager. Inductor drops a
`.contiguous()` before it and lays the tensor out as it likes.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from ..shared.demo import Demo, rand
from ..shared.edit import Edit
from ..shared.pin import pin_for

aten = torch.ops.aten


def _observes(node: Node, user: Node) -> bool:
    if user.target is aten.view.dtype:
        return node.meta["val"].itemsize != user.meta["val"].itemsize
    return user.target is aten.view_as_complex.default


def install(edit: Edit) -> None:
    pin_for(edit, _observes)


def demo(device: str) -> Demo:
    def fn(x: Any) -> Any:
        return x.t().contiguous().view(torch.complex64).abs()

    return Demo(fn, [(rand(device, 4, 6),)])
