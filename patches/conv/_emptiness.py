"""Traces an op that asks whether its input is empty, so that it is right for an empty one too.

Such an op wants to take a short cut. It is given one row of zeros in place of none, and that is cut
from its result again. A norm needs no row: it is told that its input is not empty, which the
program itself never is, and its long way is right.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, statically_known_true
from torch.utils._pytree import tree_leaves, tree_map_only

from ...base import record
from ...base.edit import Function
from ...base.examples import has_unbacked, is_unbacked
from ...base.layouts import is_strided

_NAME = "conv.nonempty"
_PRESUMED = "strideguard_presumed"  # on a ShapeEnv: the sizes that its ops have asked about
# Over one key of zeros they give what they do over none.
_ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")


class _Thread(threading.local):
    presumed: Sequence[Any] | None = None  # the sizes of the op that is being traced


_thread = _Thread()


def _open_sizes(arguments: Any) -> list[Any]:
    """The data-dependent sizes of these tensors that may be 0."""
    tensors = filter(has_unbacked, filter(is_strided, tree_leaves(arguments)))
    sizes = [n for tensor in tensors for n in tensor.shape if is_unbacked([n])]
    with disable_proxy_modes_tracing() if sizes else nullcontext():
        return [n for n in sizes if not statically_known_true(n >= 1)]


def _answer(question: Any, sizes: list[Any], shape_env: Any) -> bool | None:
    """If no size is 0."""
    positive = {size: sympy.Dummy(integer=True, positive=True) for size in sizes}
    question = shape_env.simplify(question).xreplace(positive)
    signs = {
        symbol: sympy.Dummy(integer=True, nonnegative=True)
        for symbol in question.free_symbols
        if symbol in shape_env.var_to_range and shape_env.var_to_range[symbol].lower >= 0
    }
    question = question.xreplace(signs)
    return bool(question) if question in (sympy.true, sympy.false) else None


def presumed_answer(node: SymNode, file: str, line: int) -> bool | None:
    """A norm's backward formula or lowering asks again, outside any op of the program."""
    known, sizes = vars(node.shape_env).setdefault(_PRESUMED, set()), _thread.presumed
    is_later = record.thread.in_inductor or torch._C._current_autograd_node() is not None
    if sizes is None:
        sizes = [*known] if is_later else []
    answer = _answer(node.expr, [*map(node.shape_env.replace, sizes)], node.shape_env)
    if answer is None or not sizes:
        return None
    known.update(sizes)
    if _thread.presumed:
        record.note_traced(_NAME, "a norm", "takes no short cut for an empty input")
    return answer


@contextmanager
def _presuming(sizes: Sequence[Any]) -> Iterator[None]:
    before, _thread.presumed = _thread.presumed, [size.node.expr for size in sizes]
    try:
        yield
    finally:
        _thread.presumed = before


def without_short_cut(original: Function, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """For a norm."""
    if not (sizes := _open_sizes(x)):
        return original(x, *args, **kwargs)
    with _presuming(sizes):
        return original(x, *args, **kwargs)


def _asked_about(sizes: list[Any], error: BaseException | None) -> list[Any]:
    while error is not None and not isinstance(error, GuardOnDataDependentSymNode):
        error = error.__cause__
    asked = (n for n in sizes if error and n.node.expr.free_symbols & error.cond.free_symbols)
    return [*{n.node.expr: n for n in asked}.values()]


def _dims_of(size: Any, x: Tensor) -> list[int]:
    sizes = enumerate(x.shape)
    return [dim for dim, n in sizes if is_unbacked([n]) and statically_known_true(n == size)]


def _with_a_row(size: Any, x: Tensor) -> Tensor:
    for dim in _dims_of(size, x):
        widths = [0, 0] * (x.dim() - 1 - dim) + [0, torch.sym_max(size, 1) - size]
        x = torch.constant_pad_nd(x, widths)
    return x


def _without_it(size: Any, x: Tensor) -> Tensor:
    for dim in _dims_of(torch.sym_max(size, 1), x):
        x = x.narrow(dim, 0, size)
    return x


def _on_a_row(name: str, sizes: list[Any], arguments: Any, call: Function) -> Any:
    """NotImplemented if the row would show: in a result that has no such size, or by an update."""
    for size in sizes:
        arguments = tree_map_only(Tensor, partial(_with_a_row, size), arguments)
    result = call(arguments)
    results = [each for each in tree_leaves(result) if isinstance(each, Tensor)]
    is_update = any(each is given for each in results for given in tree_leaves(arguments))
    kept = all(_dims_of(torch.sym_max(size, 1), each) for each in results for size in sizes)
    if is_update or not (results and (kept or name in _ATTENTION)):
        return NotImplemented
    for size in sizes:
        result = tree_map_only(Tensor, partial(_without_it, size), result)
    return result


def traced(op: Any, arguments: Any, call: Function) -> Any:
    """The result of `call(arguments)`, which runs an op of the program's."""
    if not (sizes := _open_sizes(arguments)):
        return call(arguments)
    name = record.name_of(op).removeprefix("aten.").partition(".")[0]
    with _presuming(()):
        try:
            return call(arguments)
        except RuntimeError as error:
            if not (sizes := _asked_about(sizes, error)):
                raise
        if (result := _on_a_row(name, sizes, arguments, call)) is not NotImplemented:
            record.note(_NAME, op, "is given a row of zeros if its input is empty", True)
            return result
        for size in sizes:
            torch._check(size >= 1)
        record.note(_NAME, op, "asserts at run time that its input is not empty")
        return call(arguments)
