"""What a call's name says, be it a method, a function of torch's or an operator."""

from __future__ import annotations

import operator

from torch.fx import Node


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
