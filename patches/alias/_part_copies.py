"""Copies of a compiled part's arguments, for backward to save in place of memory that is updated.

A clone has no gaps, no offset and nothing around it. Where the part could tell, the whole storage
is copied.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...base.layouts import storage_length
from .._analysis.names import name_of, observes_layout
from .._analysis.traits import Trait, named_has
from .._hooks.dynamo import storages_under

Copier = Callable[[Tensor], Tensor]


class _WithItsStorage(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor) -> Tensor:
        memory = x.as_strided((storage_length(x),), (1,), 0)
        return memory.clone().as_strided(x.shape, x.stride(), x.storage_offset()).detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        """Backward needs nothing."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _can_tell(call: Node) -> bool:
    return observes_layout(call) or named_has(name_of(call), Trait.COPIES_STORAGE)


def copiers_for(values: Iterable[Node], calls: Iterable[Node]) -> dict[str, Copier]:
    """How to copy each of these nodes' values, by its name, so that none of the calls can tell."""
    given = (each for call in filter(_can_tell, calls) for each in call.all_input_nodes)
    seen = {storage for each in given for storage in storages_under(each)}
    return {
        node.name: torch.clone if seen.isdisjoint(storages_under(node)) else _WithItsStorage.apply
        for node in values
    }


def copied(args: Sequence[Any], copiers: Mapping[int, Copier]) -> list[Any]:
    return [copiers[n](x) if n in copiers else x for n, x in enumerate(args)]
