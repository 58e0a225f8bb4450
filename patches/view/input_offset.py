"""`as_strided` with an offset, on an input that is a slice, is right for the first slice only.

The offset counts from the start of the storage, and compiled code counts from the input's first
element, so the input's own offset is built into the graph. But Dynamo does not guard on it, and
the cache keys leave it out. Here both take it in, for a graph that has such a call. As with sizes,
the next compile makes the offset symbolic, and then serves every slice.

https://github.com/pytorch/pytorch/issues/175325
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from ...base import record
from ...base.edit import Edit, Function
from ...base.layouts import is_strided, may_overlap
from .._analysis.names import is_in_place, is_opaque, name_of
from .._analysis.traits import Trait, named_has
from .._hooks.dynamo import (
    CAPTURED,
    Captured,
    calls_in,
    depend_on_offset,
    is_written,
    scatters_under,
    storages_under,
    written_by,
)
from .._infra.cache import KEYS
from .._infra.composite import wrap_composite
from .._infra.demo import Demo, rand


def _windows(calls: Iterable[tuple[str, Node]]) -> list[tuple[str, Node]]:
    cuts = ((name, node) for name, node in calls if name.startswith(("as_strided", "unfold")))
    return [(name, node) for name, node in cuts if node.args and isinstance(node.args[0], Node)]


def _counts_from_storage(name: str, node: Node) -> bool:
    position = 4 if "scatter" in name else 3
    given = node.args[position] if len(node.args) > position else node.kwargs.get("storage_offset")
    return name.startswith("as_strided") and given is not None


def _may_be_cut_again(name: str, node: Node) -> bool:
    """aten.unfold_write makes a write through such a view one at an offset of the base."""
    value = node.meta.get("example_value")
    if name == "unfold":
        return is_strided(value) and may_overlap(value)
    return name == "as_strided" and node.all_input_nodes[0].op != "placeholder"


def _storage(node: Node) -> int | None:
    return min(storages_under(node.all_input_nodes[0]), default=None)


def _handed_to_ops(graph: Captured) -> dict[int | None, Node]:
    """An input's new value has the offset that was traced, unless it is written back at once.

    So has a view that an op updates, which only Inductor cuts again from where its input is now.
    """
    updated: set[int] = set()
    own = {id(arg.fake_tensor) for arg in graph.inputs}
    found: dict[int | None, Node] = {}
    for _, node in graph.calls:
        if not is_opaque(node):
            updated.update(x.untyped_storage()._cdata for x in written_by(node))
            continue
        if not graph.by_inductor:
            found |= {
                x.untyped_storage()._cdata: node for x in written_by(node) if id(x) not in own
            }
        if updated:
            given = {s for each in node.all_input_nodes for s in storages_under(each)}
            found |= dict.fromkeys(updated & given, node)
    return found


def _counted_in(graph: Captured, windows: list[tuple[str, Node]]) -> dict[int | None, Node]:
    """The storages from whose start a window counts, and those whose copies it or an op sees."""
    counting = {node: node for name, node in windows if _counts_from_storage(name, node)}
    opaque = [node for _, node in graph.calls if is_opaque(node)]
    users = counting | scatters_under(graph.calls, [*opaque, *counting])
    return {_storage(user): window for user, window in users.items()}


def _needs_grad(window: Node) -> bool:
    """As under `grad`, although its input does not."""
    return getattr(window.meta.get("example_value"), "requires_grad", False)


def _guard(graph: Captured) -> None:
    """Other backends hand the op the input itself, unless AOTAutograd has used its offset."""
    calls = _windows(graph.calls)
    counted = _counted_in(graph, calls)
    recut = {_storage(node): node for name, node in calls if _may_be_cut_again(name, node)}
    if not graph.by_inductor:  # it is a write through `as_strided`, at the offset that was traced
        recut |= {_storage(node): node for name, node in graph.calls if name == "fill_diagonal_"}
    handed = _handed_to_ops(graph)
    for arg in graph.inputs if counted or recut or handed else ():
        fake = arg.fake_tensor
        storage = fake.untyped_storage()._cdata
        node = counted.get(storage)
        if node and not (graph.by_inductor or fake.requires_grad or _needs_grad(node)):
            node = None
        if is_written(fake):
            node = counted.get(storage) or recut.get(storage) or handed.get(storage)
        if node:
            depend_on_offset("view.input_offset", graph, arg, node)


def _offsets(gm: GraphModule, inputs: Sequence[Any]) -> list[str]:
    calls = list(calls_in(gm))
    nodes = [node for _, node in calls]
    keeps = any(is_in_place(n) or named_has(name_of(n), Trait.COPIES_STORAGE) for n in nodes)
    if (keeps and any(map(is_opaque, nodes))) or any(
        _counts_from_storage(name, node)
        or _may_be_cut_again(name, node)
        or name.startswith("as_strided_scatter")  # its result has its argument's offset
        for name, node in _windows(calls)
    ):
        return [str(each.storage_offset()) for each in inputs if is_strided(each)]
    return []


def _fill_diagonal(original: Function, x: Tensor, value: Any, wrap: bool = False) -> Tensor:
    """With `wrap`, torch's kernel cannot take a tensor whose offset has become a symbol."""
    if not (wrap and x.dim() == 2 and x._has_symbolic_sizes_strides):
        return original(x, value, wrap)
    record.note_traced("view.input_offset", "fill_diagonal_", "wraps at any size and offset")
    rows, columns = x.shape
    if rows > columns + 1:
        below = x[columns + 1 :]
        x.as_strided(
            ((below.numel() + columns) // (columns + 1),),
            (sum(x.stride()),),
            below.storage_offset(),
        ).fill_(value)
    return original(x, value, False)


def install(edit: Edit) -> None:
    wrap_composite(edit, torch.ops.aten.fill_diagonal_.default, _fill_diagonal)
    edit.register(CAPTURED, lambda graph: _guard)
    edit.register(KEYS, _offsets)


SYMPTOM = "wrong numbers"


def demo(device: str) -> Demo:
    calls = [(rand(device, 35 + offset)[offset:],) for offset in (5, 7)]
    return Demo(lambda x: x.as_strided((3, 2), (4, 1), 8) * 2, calls)
