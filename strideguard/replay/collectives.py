"""Keeps a run from the other ranks: stops its collectives, or has local stand-ins for them."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from ..base.edit import Edit, Function
from ..process.errors import Unchecked
from ..tensors.layout import Layout
from ..tensors.storage import storage_id
from ..tensors.trees import map_tensors, tensors
from .observer import Observer

WAIT = "_c10d_functional::wait_tensor"
_METHODS = re.compile(r"_?(all|reduce|broadcast|gather|scatter|send|recv|.*barrier)")
# Integers may be indices or sizes, so only these get them: a rank's own are among the results.
_OF_INTEGERS = re.compile(r"_c10d_functional::(all_reduce|all_gather)")
_OF_FLOATS = re.compile(r"_c10d_functional::(all_|reduce_scatter|broadcast)")


def is_collective(op: OpOverload) -> bool:
    return "c10d" in op.namespace and "_wrap_tensor" not in op._schema.name


@contextmanager
def no_collectives() -> Iterator[None]:
    """Stops those of this thread, which no dispatch mode sees inside a custom op."""
    edit, thread = Edit(), threading.get_ident()

    def stopped(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            raise Unchecked("a custom op in it holds a collective, which may not run twice")
        return original(*args, **kwargs)

    group = getattr(torch.distributed, "ProcessGroup", object)
    for name in filter(_METHODS.match, vars(group)):
        edit.wrap(group, name, stopped)
    with edit:
        yield


def _filled(like: Tensor, values: Tensor) -> Tensor:
    count, flat = like.numel(), values.flatten()
    if not len(flat):
        return values.new_zeros(like.shape)
    return flat.repeat(-(-count // len(flat)))[:count].view(like.shape).clone()


def stand_in(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Returns a result of the collective's size, made of this rank's own values."""
    if op._schema.name == WAIT:
        return args[0]
    given = tensors(args[:1])
    known = _OF_FLOATS if all(t.is_floating_point() for t in given) else _OF_INTEGERS
    if not known.match(op._schema.name):
        raise Unchecked(f"{op} may not run twice, and nothing can stand in for it")
    if "out" in kwargs:
        return kwargs["out"].copy_(_filled(kwargs["out"], given[0]))
    if op._schema.is_mutable:
        return args[0]
    on_meta = functools.partial(torch.empty_like, device="meta")
    with torch.utils._python_dispatch._disable_current_modes():
        like = op(map_tensors(on_meta, args[0]), *args[1:], **kwargs)
    each = iter(given)
    return map_tensors(lambda result: _filled(result, next(each)), like)


@contextmanager
def standing_in() -> Iterator[None]:
    def on_call(op: OpOverload, args: Any, kwargs: Any) -> Any:
        return stand_in(op, args, kwargs) if is_collective(op) else op(*args, **kwargs)

    with no_collectives(), Observer(on_call):
        yield


def without_repeats(form: Callable[..., Any]) -> Callable[..., Any]:
    """Has its forward make a collective on the very same tensor once, as compiled code may."""

    def run(*inputs: Any) -> Any:
        seen: dict[Any, tuple[Tensor, Tensor]] = {}  # the tensor is kept, and so its storage's id

        def on_call(op: OpOverload, args: Any, kwargs: Any) -> Any:
            is_pure = is_collective(op) and not (op._schema.is_mutable or op._schema.name == WAIT)
            if not (is_pure and isinstance(given := args[0], Tensor)):
                return op(*args, **kwargs)
            version = 0 if given.is_inference() else given._version
            key = op, storage_id(given), Layout.of(given), version, repr(args[1:])
            if key in seen:
                return torch.ops._c10d_functional.wait_tensor(seen[key][1]).clone()
            return seen.setdefault(key, (given, op(*args, **kwargs)))[1]

        with Observer(on_call):
            return form(*inputs)

    return run
