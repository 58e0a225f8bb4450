"""The one wrapper of Inductor's lowerings of `clone`, `copy` and `copy_`.

A rule may replace the source, or lower the node itself. If none does that, torch lowers it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch._inductor import lowering
from torch._inductor.virtualized import V
from torch.fx import Node

from ...base.edit import Edit, Function, Rules

aten = torch.ops.aten
_SOURCE_AT = {aten.clone.default: 0, aten.copy.default: 1, aten.copy_.default: 1}


@dataclass
class Copy:
    op: Any
    node: Node | None  # none for a step in the lowering of another op
    source: Any  # lowered
    first: Any  # the first argument, lowered: the target, unless this is a clone

    @property
    def source_node(self) -> Any:
        return self.node and self.node.args[_SOURCE_AT[self.op]]


def _lower(op: Any, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    node, at = V.graph.current_node, _SOURCE_AT[op]
    is_its_node = getattr(node, "target", None) is op
    copy = Copy(op, node if is_its_node else None, args[at], args[0])
    for _, rule in COPY:
        if (result := rule(copy)) is not None:
            return result
    return original(*args[:at], copy.source, *args[at + 1 :], **kwargs)


_WRAPPERS = {op: partial(_lower, op) for op in _SOURCE_AT}


def _hook(edit: Edit) -> None:
    for op, wrapper in _WRAPPERS.items():
        edit.wrap(lowering.lowerings, op, wrapper)


COPY = Rules[Callable[[Copy], Any]](_hook)  # the result, or None
