"""Spells a graph's autocast regions as `with` blocks.

Dynamo records them as pairs of calls, which on torch 2.11 it cannot trace again.
"""

from __future__ import annotations

import re
import textwrap
from typing import Any

from torch.fx import GraphModule

from .captured import copy_of, name_of

_ENTER = re.compile(r"\w+ = [\w.]+\._enter_autocast(\(.*?\))")


def _as_blocks(body: list[str]) -> list[str]:
    lines, depth = [], 0
    for line in "".join(body).splitlines():
        if entered := _ENTER.match(line):
            block = f"with torch.autocast{entered[1]}:\n    pass\n"
            lines.append(textwrap.indent(block, "    " * depth))
            depth += 1
        elif "._exit_autocast(" in line:
            depth -= 1
        else:
            lines.append("    " * depth + line + "\n")
    return lines


def with_blocks(fn: Any) -> Any:
    """Returns a copy of a graph that has such regions, and anything else as it is."""
    nodes = fn.graph.nodes if isinstance(fn, GraphModule) else ()
    if not any(n.op == "call_function" and name_of(n) == "_enter_autocast" for n in nodes):
        return fn
    graph = copy_of(fn.graph)
    graph.on_generate_code(lambda _: _as_blocks)
    return GraphModule(fn, graph)
