"""Traces an op again for an input that is not empty, if it had to know that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, statically_known_true
from torch.utils._pytree import tree_leaves

from ...base import record
from ...base.edit import Edit, Function
from ...base.examples import is_unbacked


def _question(error: BaseException | None) -> Any:
    while error is not None and not isinstance(error, GuardOnDataDependentSymNode):
        error = error.__cause__
    return error and error.cond


def _assume(op: object, arguments: Any, question: Any) -> bool:
    """Whether there was a size in the question that could be taken not to be 0."""
    tensors = (each for each in tree_leaves(arguments) if isinstance(each, Tensor))
    sizes: list[Any] = [n for tensor in tensors for n in tensor.shape if is_unbacked([n])]
    asked = [n for n in sizes if n.node.expr.free_symbols & question.free_symbols]
    open_sizes = [n for n in asked if not statically_known_true(n >= 1)]
    for size in open_sizes:
        torch._check(size >= 1)
        record.note("conv.nonempty", op, "asserts at run time that its input is not empty")
    return bool(open_sizes)


def retried(op: object, arguments: Any, call: Callable[[], Any]) -> Any:
    try:
        return call()
    except RuntimeError as error:
        question = _question(error)
        if question is None or not _assume(op, arguments, question):
            raise
    return call()


def _exported(
    original: Function, self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    return retried(func, (args, kwargs), lambda: original(self, func, types, args, kwargs))


def install(edit: Edit) -> None:
    """For `torch.export`, whose module is imported later than Dynamo, or never."""
    from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler

    edit.wrap(_NonStrictTorchFunctionHandler, "__torch_function__", _exported)
