"""A lazily negated tensor, such as `z.conj().imag`, is read and written with the wrong sign.

The trace resolves the sign by a copy, and Inductor's kernels copy memory as it is.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._inductor import lowering
from torch.fx import Node

from ...base import record
from ...base.edit import Edit
from ...base.layouts import is_strided
from .._analysis.aliases import NOW
from .._hooks.copies import COPY, Copy
from .._hooks.noops import KEEP
from .._infra.demo import Demo


def _is_negated(node: Any) -> bool:
    """Whether its memory has the other sign. A view that the graph itself negates is computed."""
    base = NOW.base(node) if isinstance(node, Node) else None
    value = base.meta.get("val") if base and base.op != "call_function" else None
    return is_strided(value) and value.is_neg()


def _changes_sign(copy: Node, source: Any) -> bool:
    return _is_negated(copy) != _is_negated(source)


def _resolve(copy: Copy) -> None:
    if copy.node and _changes_sign(copy.node, copy.source_node):
        record.note("view.negated", copy.node, "resolves the sign of a lazily negated tensor")
        copy.source = lowering.lowerings[torch.ops.aten.neg.default](copy.source)


def install(edit: Edit) -> None:
    edit.register(KEEP, _changes_sign)
    edit.register(COPY, _resolve)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    x = torch.randn(5, dtype=torch.complex64, device=device).conj().imag
    return Demo(lambda x: x + 1, [(x,)])
