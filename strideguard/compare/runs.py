"""All that one call shows."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..base.layouts import is_strided
from ..report.reasons import Note, Reason
from ..tensors.storage import storage_id
from ..tensors.subclasses import kind_of, named_parts
from ..tensors.trees import named_leaves

Key = tuple[str, str]  # the kind of fault, and a name
_EXACT = (type(None), bool, int, str, bytes, enum.Enum, range)
_OF_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format)


def gradient_key(name: str) -> Key:
    return "gradient", f"the gradient of {name}"


@dataclass
class Run:
    values: dict[Key, Tensor] = field(default_factory=dict)
    plain: dict[str, Any] = field(default_factory=dict)  # results that are no tensors
    shares_with: dict[str, str] = field(default_factory=dict)
    same_as: dict[str, str] = field(default_factory=dict)  # an earlier result, as an object
    not_compared: list[Note] = field(default_factory=list)
    ends: dict[str, Tensor] = field(default_factory=dict)  # the results that need gradients

    def add(self, key: Key, tensor: Tensor) -> None:
        """Adds a tensor, or the parts of a wrapper."""
        kind, name = key
        self.values.update({(kind, each): part for each, part in named_parts(tensor, name)})
        if wrapper := kind_of(tensor):
            self.plain[f"the type of {name}"] = wrapper

    @classmethod
    def of(cls, inputs: dict[str, Tensor], result: Any, called: str = "output") -> Run:
        """Returns the results, still attached to autograd, and the inputs as the call has left
        them.
        """
        run = cls()
        for name, leaf in named_leaves(result, called):
            if is_strided(leaf):
                run.add(("values", name), leaf)
                run.ends.update({name: leaf} if leaf.requires_grad else {})
            elif isinstance(leaf, (float, complex)):  # mostly an `.item()`, and so rounded
                run.values["values", name] = torch.tensor(leaf, device="cpu")
            elif isinstance(leaf, (*_EXACT, *_OF_TORCH)):
                run.plain[name] = leaf
            else:
                kind = f"{leaf.layout} tensor" if isinstance(leaf, Tensor) else type(leaf).__name__
                text = f"{name}, whose type is {kind.removeprefix('torch.')}"
                run.not_compared.append(Note(Reason.UNSUPPORTED, text))
        outputs = run.outputs
        given = dict(part for name, t in inputs.items() for part in named_parts(t, name))
        run.values.update({("mutation", name): tensor for name, tensor in given.items()})
        run.shares_with = _sharing({**given, **outputs})
        first: dict[int, str] = {}
        run.same_as = {name: first.setdefault(id(t), name) for name, t in outputs.items()}
        return run

    @property
    def outputs(self) -> dict[str, Tensor]:
        return {name: tensor for (kind, name), tensor in self.values.items() if kind == "values"}

    def detached(self) -> Run:
        self.values = {key: tensor.detach() for key, tensor in self.values.items()}
        self.ends = {}
        return self


def _sharing(named: dict[str, Tensor]) -> dict[str, str]:
    """Returns for each tensor, the first one before it with the same storage."""
    first: dict[int, str] = {}
    owners = {n: first.setdefault(storage_id(t), n) for n, t in named.items() if t.numel()}
    return {name: owner for name, owner in owners.items() if owner != name}
