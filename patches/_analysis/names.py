"""What a call's name says, be it a method, a function of torch's or an operator."""

from __future__ import annotations

import operator

from torch.fx import Node

from ...base.operators import is_custom
from .traits import OBSERVES_STRIDES, named_has


def name_of(node: Node) -> str:
    """The same for a method, a function of torch's and an operator."""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def is_in_place(node: Node) -> bool:
    """Whether it updates its first argument, as far as its name tells."""
    name = name_of(node)
    is_operator = getattr(node.target, "__module__", None) == "_operator"
    by_operator = name == "setitem" or (name.startswith("i") and hasattr(operator, name[1:]))
    by_name = name.endswith("_") and not name.endswith("__")
    return bool(node.all_input_nodes) and (by_operator if is_operator else by_name)


def is_opaque(node: Node) -> bool:
    """A custom op or a Triton kernel, which may read the layout of what it is handed."""
    is_wrapped = name_of(node).startswith(("triton_kernel_wrapper", "auto_functionalized"))
    return is_wrapped or is_custom(getattr(node.target, "default", node.target))


def observes_layout(node: Node) -> bool:
    return is_opaque(node) or named_has(name_of(node), OBSERVES_STRIDES)
