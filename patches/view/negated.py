"""A lazily negated tensor, such as `z.conj().imag`, is read and written with the wrong sign.

The trace resolves the sign by a copy, and Inductor's kernels copy memory as it is.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch._inductor import lowering
from torch._inductor.virtualized import V
from torch.fx import Node

from ...base import record
from ...base.edit import Edit, Function
from ...base.layouts import is_strided
from .._analysis.aliases import NOW
from .._hooks.noops import KEEP
from .._infra.demo import Demo

aten = torch.ops.aten
_SOURCE = {aten.clone.default: 0, aten.copy.default: 1, aten.copy_.default: 1}


def _is_negated(node: Any) -> bool:
    """Whether its memory has the other sign. A view that the graph itself negates is computed."""
    base = NOW.base(node) if isinstance(node, Node) else None
    value = base.meta.get("val") if base and base.op != "call_function" else None
    return is_strided(value) and value.is_neg()


def _changes_sign(copy: Node, source: Any) -> bool:
    return _is_negated(copy) != _is_negated(source)


def _lower(op: Any, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    node, at = V.graph.current_node, _SOURCE[op]
    if node.target is op and _changes_sign(node, node.args[at]):
        record.note("view.negated", node, "resolves the sign of a lazily negated tensor")
        args = (*args[:at], lowering.lowerings[aten.neg.default](args[at]), *args[at + 1 :])
    return original(*args, **kwargs)


def install(edit: Edit) -> None:
    edit.register(KEEP, _changes_sign)
    for op in _SOURCE:
        edit.wrap(lowering.lowerings, op, partial(_lower, op))


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    x = torch.randn(5, dtype=torch.complex64, device=device).conj().imag
    return Demo(lambda x: x + 1, [(x,)])
