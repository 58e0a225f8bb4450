"""The gradient of `as_strided` fails to trace if a size depends on the data.

Its formula asks which sizes are 0 or 1, to leave them out, and whether elements overlap. To leave
none out and to allow for overlaps is right at every size, so here an open question is answered so.
"""

from __future__ import annotations

import operator
import threading
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ...base import record
from ...base.edit import Edit, Function
from ...base.examples import evaluate
from ...base.layouts import at_least_0
from .._hooks.functionalize import REDISPATCH, Call
from .._hooks.op_rules import OpRule, one_of
from .._hooks.questions import UNANSWERED
from .._infra.demo import Demo, masks, rand

aten = torch.ops.aten


class _Thread(threading.local):
    length: torch.SymInt | None = None  # of the next `arange`, which is told 0


_thread = _Thread()


def _is_in_the_formula(file: str = ".cpp") -> bool:
    """`file` is the one that asks. The ops that the formula calls ask from Python."""
    step = torch._C._current_autograd_node()
    is_its_step = step is not None and step.name().startswith("AsStridedBackward0")
    return is_its_step and file.endswith((".h", ".cpp"))


def _tell() -> None:
    record.note_traced("view.masked_gradient", aten.as_strided, "has one gradient for every size")


def _general_answer(question: SymNode, file: str, line: int) -> bool | None:
    if not _is_in_the_formula(file):
        return None
    _tell()
    relation = getattr(question.expr, "rel_op", None)
    if relation in ("<", ">"):  # it sorts the strides, and its proof holds in any order
        return bool(evaluate(question.expr, question.shape_env))
    return {"==": False, "!=": True, "<=": True, ">=": True}.get(str(relation))


def _guard_int(original: Function, self: SymNode, file: str, line: int) -> int:
    """For overlaps the formula numbers its storage by an `arange` that takes only a plain int."""
    try:
        return original(self, file, line)
    except GuardOnDataDependentSymNode:
        if not _is_in_the_formula(file):
            raise
    _tell()
    _thread.length = torch.SymInt(self)
    return 0


def _with_its_length(call: Call) -> Any:
    if call.op is aten.arange.start and _thread.length is not None:
        size, _thread.length = at_least_0(_thread.length), None
    elif call.op is aten.new_zeros.default and _is_in_the_formula():
        size = [*map(at_least_0, call.args[1])]
        if all(map(operator.is_, size, call.args[1])):
            return NotImplemented
    else:
        return NotImplemented
    with call.mode:
        return call.op(call.args[0], size, **call.kwargs)


def install(edit: Edit) -> None:
    edit.wrap(SymNode, "guard_int", _guard_int)
    edit.register(UNANSWERED, _general_answer)
    edit.register(
        REDISPATCH, OpRule(one_of(aten.arange.start, aten.new_zeros.default), _with_its_length)
    )


SYMPTOM = "crash: Could not guard on data-dependent expression"


def demo(device: str) -> Demo:
    def fn(x: Tensor, keep: Tensor) -> Tensor:
        rows = x[keep]
        return rows.as_strided((rows.size(0), 3, 2), (4, 1, 1)).sin()

    x = rand(device, 6, 4, grad=True)
    return Demo(fn, [(x, keep) for keep in masks(device, 6, 4, 1)])
