"""Finds and replaces the tensors in nested arguments and results."""

from __future__ import annotations

import copy
import copyreg
import dataclasses
import enum
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from ..process.errors import Unchecked

_MOST_LEAVES = 10_000
_CLOSED = (enum.Enum, logging.Logger)  # one logger leads to all others


def _slots(tree: Any) -> dict[str, Any]:
    """Returns them if they hold a tensor. Those of a path or a fraction are its own business."""
    if not hasattr(type(tree), "__slots__"):
        return {}
    names = copyreg._slotnames(type(tree))  # type: ignore[attr-defined]
    slots = {name: getattr(tree, name) for name in names if hasattr(tree, name)}
    return slots if _pytree.tree_any_only(Tensor, lambda _: True, slots) else {}


def _attributes(tree: Any) -> dict[str, Any] | None:
    """Returns the fields of a dataclass, or of a plain object such as a key-value cache."""
    if isinstance(tree, _CLOSED) or callable(tree):
        return None
    if dataclasses.is_dataclass(tree):
        return {f.name: getattr(tree, f.name, None) for f in dataclasses.fields(tree)}
    if type(tree).__module__ == "builtins":
        return None
    return {**getattr(tree, "__dict__", {}), **_slots(tree)}


def _children(tree: Any) -> tuple[list[tuple[str, Any]], Callable[[list[Any]], Any]]:
    """Returns what is directly inside, with names, and a way to build the same thing of other
    parts.
    """
    if isinstance(tree, torch.Size):
        return [(f"[{dim}]", n) for dim, n in enumerate(tree)], torch.Size
    top = id(tree)  # `is_leaf` stays in a reference cycle, and must not keep the tensors alive
    pairs, spec = _pytree.tree_flatten(tree, is_leaf=lambda node: id(node) != top)
    if not spec.is_leaf():
        keys = list(tree) if isinstance(tree, Mapping) and len(tree) == len(pairs) else None
        names = [f"[{key!r}]" for key in keys or range(len(pairs))]
        return list(zip(names, pairs, strict=True)), spec.unflatten
    attributes = _attributes(tree) or {}

    def rebuild(values: list[Any]) -> Any:
        rebuilt = copy.copy(tree)
        for name, value in zip(attributes, values, strict=True):
            object.__setattr__(rebuilt, name, value)
        return rebuilt

    return [(f".{name}", value) for name, value in attributes.items()], rebuild


def named_leaves(
    tree: Any, name: str = "", above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Yields the tensors, and all else that has nothing inside it."""
    if isinstance(tree, Tensor):
        yield name, tree
    elif id(tree) not in above and len(above) < 12:
        children = _children(tree)[0]
        if not children and not isinstance(tree, (tuple, list, dict)):
            yield name, tree
        for key, child in children:
            yield from named_leaves(child, name + key, (*above, id(tree)))


def need_to_be_small(tree: Any) -> None:
    """Refuses an object that leads to half the program, as pytest's `request` does."""
    if any(itertools.islice(named_leaves(tree), _MOST_LEAVES, None)):
        raise Unchecked(f"its arguments lead to over {_MOST_LEAVES:,} values")


def named_tensors(tree: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    return (pair for pair in named_leaves(tree, name) if isinstance(pair[1], Tensor))


def tensors(tree: Any) -> list[Tensor]:
    return [tensor for _, tensor in named_tensors(tree)]


def map_tensors(change: Callable[[Tensor], Any], tree: Any, above: tuple[int, ...] = ()) -> Any:
    """Returns a copy of the containers, with each tensor changed, in the order of
    `named_tensors`.
    """
    if isinstance(tree, Tensor):
        return change(tree)
    if id(tree) in above or len(above) >= 12:
        return tree
    children, rebuild = _children(tree)
    if not isinstance(tree, (list, dict)) and not tensors(tree):
        return tree
    return rebuild([map_tensors(change, child, (*above, id(tree))) for _, child in children])
