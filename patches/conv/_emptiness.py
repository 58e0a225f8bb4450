"""Traces an op that asks whether its input is empty, so that it is right for an empty one too.

Such an op wants to take a short cut. It is given one row of zeros in place of none, and that is cut
from its result again. If the result has no rows, as with `logsumexp`, the op is traced for an empty
input too, and the size picks one of the two. A norm needs no row: it is told that its input is not
empty, which the program itself never is, and its long way is right.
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
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
    statically_known_true,
    sym_eq,
)
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ...base import record
from ...base.edit import Function
from ...base.examples import has_unbacked, is_unbacked
from ...base.layouts import is_slice, is_strided, lies_in, order_of
from .._analysis.names import observes_layout
from .._analysis.subgraphs import bodies_of
from .._hooks.dynamo import calls_in

_NAME = "conv.nonempty"
_PRESUMED = "strideguard_presumed"  # on a ShapeEnv: the sizes that its ops have asked about
# Over one key of zeros they give what they do over none.
_ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")


class _Thread(threading.local):
    presumed: Sequence[Any] | None = None  # the sizes of the norm that is being traced
    arguments: tuple[Any, ...] = ()  # of the program's ops that are being traced


_thread = _Thread()


def _open_sizes(arguments: Any) -> list[Any]:
    """The data-dependent sizes of these tensors that may be 0."""
    tensors = filter(has_unbacked, filter(is_strided, tree_leaves(arguments)))
    sizes = [n for tensor in tensors for n in tensor.shape if is_unbacked([n])]
    with disable_proxy_modes_tracing() if sizes else nullcontext():
        return [n for n in sizes if not statically_known_true(n >= 1)]


def answer_if_not_empty(question: Any, sizes: list[Any], shape_env: Any) -> bool | None:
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
        sizes = [*known] if is_later and not _open_sizes(_thread.arguments) else []
    answer = answer_if_not_empty(node.expr, [*map(node.shape_env.replace, sizes)], node.shape_env)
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


def _asked_about(arguments: Any, error: BaseException | None) -> list[Any]:
    while error is not None and not isinstance(error, GuardOnDataDependentSymNode):
        error = error.__cause__
    if error is None:
        return []
    asked = (
        n for n in _open_sizes(arguments) if n.node.expr.free_symbols & error.cond.free_symbols
    )
    return [*{n.node.expr: n for n in asked}.values()]


def _dims_of(size: Any, x: Tensor) -> list[int]:
    sizes = enumerate(x.shape)
    return [dim for dim, n in sizes if is_unbacked([n]) and statically_known_true(n == size)]


def _with_a_row(size: Any, x: Tensor) -> Tensor:
    """In the same order in memory, which the op may pass on."""
    order = order_of(x)
    if _dims_of(size, x) and not lies_in(x, range(x.dim())) and order != sorted(order):
        padded = _with_a_row(size, x.permute(order))
        return padded.permute([order.index(dim) for dim in range(x.dim())])
    for dim in _dims_of(size, x):
        rows = torch.sym_max(size, 1)
        # Backward is told only the widths, and from their sum it could not work out the size.
        for width in [rows, -size] if x.requires_grad else [rows - size]:
            x = torch.constant_pad_nd(x, [0, 0] * (x.dim() - 1 - dim) + [0, width])
    return x


def _without_it(size: Any, x: Tensor) -> Tensor:
    for dim in _dims_of(torch.sym_max(size, 1), x):
        x = x.narrow(dim, 0, size)
    return x


def _emptied(size: Any, x: Tensor) -> Tensor:
    dims = _dims_of(size, x)
    return x.new_zeros([0 if dim in dims else n for dim, n in enumerate(x.shape)]) if dims else x


def _either(size: Any, on_a_row: Any, on_none: Any) -> Any:
    if not isinstance(on_a_row, Tensor) or _dims_of(torch.sym_max(size, 1), on_a_row):
        return on_a_row
    if not statically_known_true(sym_eq(on_a_row.shape, on_none.shape)):
        raise RuntimeError("the result has a data-dependent size of its own")
    rows = torch.scalar_tensor(size, dtype=torch.int64, device=on_a_row.device)
    return torch.where(rows > 0, on_a_row, on_none)


def _tensors(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor)]


def _is_refused_if_empty(size: Any, arguments: Any, call: Function) -> bool:
    """For an op that is also told the size, as `reshape(n, -1)` is."""

    def is_size(value: Any) -> bool:
        return isinstance(value, torch.SymInt) and statically_known_true(value == size)

    if not any(map(is_size, tree_leaves(arguments))):
        return False
    try:
        with disable_proxy_modes_tracing():
            emptied = tree_map_only(Tensor, partial(_emptied, size), arguments)
            call(tree_map(lambda value: 0 if is_size(value) else value, emptied))
    except RuntimeError:
        return True
    return False


def _on_a_row(name: str, sizes: list[Any], arguments: Any, call: Function) -> Any:
    """NotImplemented if the row would show by an update, or if eager refuses an empty input."""
    size, *others = sizes
    if _is_refused_if_empty(size, arguments, call):
        return NotImplemented
    padded = tree_map_only(Tensor, partial(_with_a_row, size), arguments)
    result = _on_a_row(name, others, padded, call) if others else call(padded)
    results = _tensors(result)
    if not results or any(each is given for each in results for given in _tensors(padded)):
        return NotImplemented
    if name not in _ATTENTION and not all(_dims_of(torch.sym_max(size, 1), x) for x in results):
        try:
            on_none = call(tree_map_only(Tensor, partial(_emptied, size), arguments))
            result = tree_map(partial(_either, size), result, on_none)
        except (RuntimeError, IndexError):
            return NotImplemented
    return tree_map_only(Tensor, partial(_without_it, size), result)


def _sees_gaps(op: Any, arguments: Any) -> bool:
    """Whether a subgraph may tell a slice from its copy with a row, which has no gaps."""
    bodies = bodies_of(op) if isinstance(op, Node) else ()
    calls = (call for body in bodies for call in calls_in(body))
    return any(observes_layout(node) for _, node in calls) and any(
        is_slice(x) for x in _tensors(arguments) if is_strided(x) and has_unbacked(x)
    )


def _after_asking(op: Any, sizes: list[Any], arguments: Any, call: Function) -> Any:
    name = record.name_of(op).removeprefix("aten.").partition(".")[0]
    fresh = sizes[0].node.shape_env.pending_fresh_unbacked_symbols
    count, may_copy = len(fresh), not _sees_gaps(op, arguments)
    if may_copy and (result := _on_a_row(name, sizes, arguments, call)) is not NotImplemented:
        record.note(_NAME, op, "is given a row of zeros if its input is empty", True)
        return result
    del fresh[count:]  # those of the results that were not used
    for size in sizes:
        torch._check(size >= 1)
    record.note(_NAME, op, "asserts at run time that its input is not empty")
    return call(arguments)


def traced(op: Any, arguments: Any, call: Function) -> Any:
    """The result of `call(arguments)`, which runs an op of the program's.

    Every op comes by here, so its sizes are looked at only once it has asked about one.
    """
    before, _thread.arguments = _thread.arguments, (*_thread.arguments, arguments)
    try:
        return call(arguments)
    except RuntimeError as error:
        if not (sizes := _asked_about(arguments, error)):
            raise
    finally:
        _thread.arguments = before
    with _presuming(()):
        return _after_asking(op, sizes, arguments, call)
