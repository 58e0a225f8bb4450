"""Finds the `as_strided` views of an exported program whose strides are the program's own numbers.

Those that it has computed from `x.stride()` are right for a copy of `x` in the example's layout.
Its own numbers count in the caller's memory, so no copy can stand in for that. Both are constants
in the graph, and only tracing can tell them apart.
"""

from __future__ import annotations

import threading
import traceback
from typing import Any

import torch
from torch._dynamo.variables import TensorVariable
from torch.fx import GraphModule

from ...base.edit import Edit, Function
from .._analysis.literal_windows import LITERAL, inputs_under
from .._analysis.traits import Trait, has
from .._hooks.exporting import EXPORTED, FINISHED, Arguments, Call

_QUESTIONS = ("stride", "is_contiguous", "dim_order")
_TRACERS = tuple(
    f"torch.{name}" for name in ("fx", "export", "_export", "_functorch", "_subclasses", "_prims")
)


class _Thread(threading.local):
    has_asked = False  # whether the program that is being exported has read a layout


_thread = _Thread()


def _is_asked_by_the_tracer() -> bool:
    for frame, _ in traceback.walk_stack(None):
        module = str(frame.f_globals.get("__name__"))
        if frame.f_code.co_name != "__torch_function__" and not module.startswith("strideguard."):
            return module.startswith(_TRACERS)
    return False


def _in_export(tracer: Any, func: Any, call: Call, arguments: Arguments) -> Any:
    if getattr(func, "__name__", None) in _QUESTIONS and not _is_asked_by_the_tracer():
        _thread.has_asked = True
    return call(arguments)


def _in_dynamo(original: Function, *args: Any, **kwargs: Any) -> Any:
    _thread.has_asked |= torch.compiler.is_exporting()
    return original(*args, **kwargs)


def _mark(gm: GraphModule) -> None:
    has_asked, _thread.has_asked = _thread.has_asked, False
    for node in () if has_asked else gm.graph.nodes:
        if has(node.target, Trait.ADDRESSES_STORAGE) and inputs_under(node):
            node.meta["custom"] = {**node.meta.get("custom", {}), LITERAL: True}


def install(edit: Edit) -> None:
    edit.register(EXPORTED, _in_export)
    for name in ("method_stride", "method_is_contiguous"):
        edit.wrap(TensorVariable, name, _in_dynamo)
    edit.register(FINISHED, _mark)
