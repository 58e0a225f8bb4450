"""Finds the `as_strided` views of an exported program whose strides or offset are its own numbers.

Those that it has computed from `x.stride()` are right for a copy of `x` in the example's layout.
Its own numbers count in the caller's memory, so no copy can stand in for that. Both are constants
in the graph, and only tracing can tell them apart. So it is with `x.storage_offset()`.
"""

from __future__ import annotations

import itertools
import threading
import traceback
from typing import Any

import torch
from torch._dynamo.variables import TensorVariable
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from ...base.edit import Edit, Function
from ...base.layouts import stored
from ...base.operators import named_arguments
from .._analysis.literal_windows import LITERAL, LITERAL_OFFSET, Windows
from .._analysis.traits import Trait, has
from .._hooks.exporting import EXPORTED, FINISHED, Arguments, Call

_QUESTIONS = {
    "stride": LITERAL,
    "is_contiguous": LITERAL,
    "dim_order": LITERAL,
    "storage_offset": LITERAL_OFFSET,
}
_TRACERS = tuple(
    f"torch.{name}" for name in ("fx", "export", "_export", "_functorch", "_subclasses", "_prims")
)


class _Thread(threading.local):
    computed = frozenset[str]()  # the marks that do not hold, since the program has read a layout
    has_traced = False  # and not only decomposed an exported program, which has its marks


_thread = _Thread()


def _is_asked_by_the_tracer() -> bool:
    for frame, _ in traceback.walk_stack(None):
        module = str(frame.f_globals.get("__name__"))
        if frame.f_code.co_name != "__torch_function__" and not module.startswith("strideguard."):
            return module.startswith(_TRACERS)
    return False


def _in_export(tracer: Any, func: Any, call: Call, arguments: Arguments) -> Any:
    _thread.has_traced = True
    if (name := getattr(func, "__name__", None)) in _QUESTIONS and not _is_asked_by_the_tracer():
        _thread.computed |= {_QUESTIONS[name]}
    return call(arguments)


def _in_dynamo(original: Function, self: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    if name in _QUESTIONS and torch.compiler.is_exporting():
        _thread.computed |= {_QUESTIONS[name]}
    return original(self, tx, name, *args, **kwargs)


def _storages(node: Node) -> set[Any]:
    return {x.untyped_storage() for x in stored(tree_leaves(node.meta.get("val")))}


def _counts_in_an_inputs_storage(window: Node, chain: list[Node]) -> bool:
    """Or in a copy of all of it."""
    named = named_arguments(window.target, window.args, window.kwargs)
    return (
        named.get("storage_offset") is not None
        and chain[-1].op == "placeholder"
        and all(
            node.op == "placeholder"
            or has(node.target, Trait.COPIES_STORAGE)
            or _storages(node) & _storages(source)
            for node, source in itertools.pairwise(chain)
        )
    )


def _mark(gm: GraphModule, _: object) -> None:
    computed, has_traced = _thread.computed, _thread.has_traced
    _thread.computed, _thread.has_traced = frozenset(), False
    windows = Windows(gm.graph)
    for node in windows.nodes if has_traced else ():
        holds = {
            LITERAL: windows.inputs_under(node),
            LITERAL_OFFSET: _counts_in_an_inputs_storage(node, windows.first_arguments(node)),
        }
        if marks := {mark: True for mark in holds if holds[mark] and mark not in computed}:
            node.meta["custom"] = {**node.meta.get("custom", {}), **marks}


def install(edit: Edit) -> None:
    edit.register(EXPORTED, _in_export)
    edit.wrap(TensorVariable, "call_method", _in_dynamo)
    edit.register(FINISHED, _mark)
