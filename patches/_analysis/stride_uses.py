"""Whether anything in a traced graph could tell if a node's result lay otherwise in memory."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._library.utils import is_builtin
from torch.fx import Node, map_arg
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from ...base import record
from ...base.examples import example
from ...base.formats import passes_on_channels_last
from ...base.layouts import is_dense, is_slice, is_strided, same_layout, same_place
from ...base.operators import named_arguments
from .traits import Trait, has
from .updates import was_updated

aten = torch.ops.aten
_CAN_TELL = Trait.ADDRESSES_STORAGE | Trait.REPORTS_LAYOUT | Trait.WRITES | Trait.MAY_ASSUME_LAYOUT


def argument(node: Node, position: int) -> Any:
    return node.args[position]


def root(node: Node) -> Node:
    """The first value of the tensor that this node is an updated value of."""
    while has(node.target, Trait.KEEPS_LAYOUT):
        node = argument(node, 0)
    return node


def passes_layout_on(node: Node) -> bool:
    """Whether its result may lie otherwise if its arguments do. `to` may return its argument."""
    names_a_format = node.kwargs.get("memory_format") not in (None, torch.preserve_format)
    is_fixed = names_a_format and getattr(node.target, "overloadpacket", None) is not aten.to
    is_fixed |= node.target is aten.contiguous.default
    return not (is_fixed or has(node.target, Trait.IGNORES_LAYOUT))


def _stays_inside(window: Node, before: torch.Tensor, after: torch.Tensor) -> bool:
    """Whether an as_strided view counts from the tensor's start, and reads only its elements."""
    given = map_arg((window.args, window.kwargs), lambda each: each.meta.get("val"))
    named = named_arguments(aten.as_strided.default, *given)
    if named.get("storage_offset") is not None or not same_layout(before, after):
        return False
    steps = zip(example(named["size"]), example(named["stride"]), strict=True)
    last = sum((size - 1) * stride for size, stride in steps)
    return is_dense(before) and last < example([before.numel()])[0]


def _is_handed_back(node: Node, output: Node, value: Any) -> bool:
    """Whether it is an input's new value, returned only so that AOTAutograd can copy it in."""
    first = root(node)
    written = any(user.target is aten.copy_.default for user in first.users)
    values = [n for n in tree_leaves(output.args) if isinstance(n, Node) and root(n) is first]
    # Such values come before the results. For one that is a result too, the input is returned.
    once = values[:1] == [node] and (
        values.count(node) == 1 or same_layout(value, node.meta["val"])
    )
    is_updated_input = first.op == "placeholder" and was_updated(first.meta.get("val"))
    return node is not first and is_updated_input and once and not written


def _can_tell(user: Node, node: Node, value: Any) -> bool:
    """Whether `user` would do something else if `node` were laid out as `value`."""
    op = user.target
    if user.op == "output":
        return not _is_handed_back(node, user, value)
    if op is operator.getitem:
        return False
    if not isinstance(op, torch._ops.OpOverload) or not is_builtin(op):
        return True
    if op is aten.as_strided.default:
        return not _stays_inside(user, node.meta["val"], value)
    if op is aten.as_strided_scatter.default or op is aten.copy_.default:
        return user.args[0] is node
    return (
        has(op, _CAN_TELL)  # an op that needs a unit stride raises when it is computed again
        or torch.Tag.nondeterministic_seeded in op.tags  # numbers are drawn in memory order
        or "unbacked_bindings" in user.meta  # its fake cannot be computed twice
    )


def _alike(a: Any, b: Any) -> bool:
    return all(
        same_place(x, y)
        and is_slice(x) == is_slice(y)
        and passes_on_channels_last(x) == passes_on_channels_last(y)
        for x, y in zip(tree_leaves(a), tree_leaves(b), strict=True)
        if is_strided(x) and is_strided(y)
    )


@contextmanager
def _faking(mode: Any) -> Iterator[None]:
    with _disable_current_modes(), record.muted(), mode, enable_python_dispatcher():
        yield


def fake_of(mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
    """The op's fake result, with nothing traced or recorded."""
    with _faking(mode):
        return op(*args, **kwargs)


def consequences(node: Node, value: Any) -> dict[Node, Any] | None:
    """The values that change if the node's is `value`, or None if something could tell."""
    if not hasattr(value, "fake_mode") or not is_strided(node.meta.get("val")):
        return None
    if _alike(value, node.meta["val"]):
        return {}
    with _faking(value.fake_mode):
        return _followed(node, value)


def _computed_again(user: Node, changed: dict[Node, Any], known: dict[Any, Any]) -> Any:
    """A trace makes a view again after each update, and a fake op costs a millisecond."""
    call = user.args, user.kwargs
    args, kwargs = map_arg(call, lambda n: changed.get(n, n.meta["val"]))
    if user.target is aten.expand.default and _are_same_numbers(args[1], args[0].shape):
        return args[0]
    if not getattr(user.target, "is_view", False):
        return user.target(*args, **kwargs)  # type: ignore[operator]
    key = user.target, repr(map_arg(call, lambda n: id(changed.get(n, n))))
    if key not in known:
        known[key] = user.target(*args, **kwargs)  # type: ignore[operator]
    return known[key]


def _are_same_numbers(sizes: Any, shape: torch.Size) -> bool:
    return all(type(n) is int for n in (*sizes, *shape)) and tuple(sizes) == shape


def _followed(node: Node, value: Any) -> dict[Node, Any] | None:
    changed, waiting = {node: value}, set(node.users)
    known: dict[Any, Any] = {}
    while waiting:
        waiting.remove(user := min(waiting))
        if has(user.target, Trait.IGNORES_LAYOUT):
            continue
        if any(_can_tell(user, n, changed[n]) for n in user.all_input_nodes if n in changed):
            return None
        if user.op == "output" or user.target is aten.copy_.default:
            continue
        try:
            result = _computed_again(user, changed, known)
            if _alike(result, user.meta["val"]):
                continue
        except (RuntimeError, ValueError, AssertionError, KeyError):  # as from a view
            return None
        changed[user] = result
        waiting.update(user.users)
    return changed


def set_value(node: Node, value: Any) -> None:
    node.meta["val"] = value
    if "tensor_meta" in node.meta and is_strided(value):
        node.meta["tensor_meta"] = _extract_tensor_metadata(value)
