"""`suggest_memory_format`, in Python and in C++, for a size that depends on the data."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import _disable_current_modes

from ...base import record
from ...base.edit import Function
from ...base.examples import evaluate, example, has_unbacked, is_unbacked
from ...base.formats import FORMATS
from ...base.layouts import is_strided

_WHAT = "takes the memory format of a tensor with a data-dependent size from a typical size"
# Of the batch in training and in eval, and of the number of elements.
_CUDNN_LIMITS = (("<=", 880801), ("<=", 65535), ("<", 2**31 - 1))

# These gradients ask whether there is no value, one, or a single row. The long way is right too.
_SHORT_CUTS = ("CumsumBackward0", "LogSigmoidBackward0", "MmBackward0", "AddmmBackward0")


class _Thread(threading.local):
    guessing = False


_thread = _Thread()


@contextmanager
def _guessing() -> Iterator[None]:
    before, _thread.guessing = _thread.guessing, True
    try:
        yield
    finally:
        _thread.guessing = before


def _tell() -> None:
    """Once in a compile, where the first such tensor is made: all that follow it are alike."""
    if not any(done.what.startswith(_WHAT) for done in record.current().actions):
        record.note_traced("conv.followers", "suggest_memory_format", _WHAT)


def python_rule(original: Function, shape: Sequence[Any], strides: Sequence[Any]) -> bool:
    if not is_unbacked((*shape, *strides)):
        return original(shape, strides)
    if answer := original(example(shape), example(strides)):
        _tell()
    return answer


def _takes_a_short_cut() -> bool:
    step = torch._C._current_autograd_node()
    return step is not None and step.name() in _SHORT_CUTS


def _asks_for_cudnn(node: SymNode, file: str) -> bool:
    """Batch norm asks in C++ whether the input is small enough. Either backend is right."""
    question = getattr(node.expr, "rel_op", None), *node.expr.args[1:]
    return question in _CUDNN_LIMITS and file.endswith((".h", ".cpp"))


def guessed_answer(node: SymNode, file: str, line: int) -> bool | None:
    if node.hint is None and _asks_for_cudnn(node, file):
        record.note_traced("conv.followers", "batch_norm", "takes its batch to suit cuDNN")
        return node.guard_or_true(file, line)
    if _thread.guessing:
        if node.hint is None:
            _tell()
    elif node.hint is None and _takes_a_short_cut():
        record.note_traced("conv.followers", "a gradient", "takes no short cut for a small input")
    else:
        return None
    return bool(evaluate(node.expr, node.shape_env))


def guessed_meta(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """For a meta that compares strides itself, or asks the C++ rule about a tensor of its own."""
    tensors = (each for each in args if isinstance(each, Tensor))
    with _guessing() if any(map(has_unbacked, tensors)) else nullcontext():
        return original(*args, **kwargs)


def _needs_a_guess(tensor: Tensor) -> bool:
    """The rule starts with the channels and the width, and ends there if the width lies inside."""
    sizes, strides = tensor.shape, tensor.stride()
    first = sizes[1], strides[1], sizes[-1], strides[-1]
    if torch.SymInt not in map(type, first) and strides[-1] < strides[1]:
        return False
    return is_unbacked((*sizes, *strides))


def answer_in_advance(original: Function, *args: Any, **kwargs: Any) -> Tensor:
    """The C++ rule cannot be wrapped, but each tensor remembers its first answer."""
    tensor = original(*args, **kwargs)
    symbolic = tensor._has_symbolic_sizes_strides
    if symbolic and is_strided(tensor) and tensor.dim() in FORMATS and _needs_a_guess(tensor):
        untraced = _disable_current_modes() if get_proxy_mode() else nullcontext()
        with _guessing(), untraced, no_dispatch():
            torch.ops.aten.is_strides_like_format(tensor, FORMATS[tensor.dim()])
    return tensor
