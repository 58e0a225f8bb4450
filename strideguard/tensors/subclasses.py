"""Tensors that wrap others, such as DTensors and quantized weights, through `__tensor_flatten__`.

Such a wrapper has no memory of its own. It is copied and compared by its plain *parts*.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .trees import tensors

_PLAIN = (Tensor, torch.nn.Parameter)


def is_wrapper(value: Any) -> bool:
    return (
        type(value) not in _PLAIN and is_traceable_wrapper_subclass(value) and not value.is_nested
    )


def _is_pending(tensor: Any) -> bool:
    """Whether it is the result of a collective, and stands for a plain tensor once waited for."""
    return hasattr(type(tensor), "trigger_wait")


def _inside(wrapper: Any) -> tuple[dict[str, Any], Any]:
    if _is_pending(wrapper):
        wrapper.trigger_wait()
    names, context = wrapper.__tensor_flatten__()
    return {name: getattr(wrapper, name) for name in names}, context


def named_parts(tensor: Tensor, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yields the plain tensors inside it, or else itself."""
    if not is_wrapper(tensor):
        yield name, tensor
        return
    for key, inner in _inside(tensor)[0].items():
        if isinstance(inner, Tensor):
            yield from named_parts(inner, name if _is_pending(tensor) else f"{name}.{key}")


def parts(tree: Any) -> list[Tensor]:
    return [part for tensor in tensors(tree) for _, part in named_parts(tensor)]


def map_parts(change: Callable[[Tensor], Tensor], tensor: Any) -> Tensor:
    """Returns a like wrapper around the changed parts, which needs no gradient."""
    if not is_wrapper(tensor):
        return change(tensor)
    inside, context = _inside(tensor)
    with torch.no_grad():
        for key, inner in inside.items():
            if isinstance(inner, Tensor):
                inside[key] = map_parts(change, inner.detach() if inner.requires_grad else inner)
        rebuilt = type(tensor).__tensor_unflatten__(inside, context, tensor.shape, tensor.stride())
    return rebuilt.requires_grad_(False) if rebuilt.requires_grad else rebuilt


def kind_of(tensor: Any) -> str | None:
    """Returns what gives a wrapper's parts their meaning: its class, and any placements."""
    if not is_wrapper(tensor) or _is_pending(tensor):
        return None
    return f"{type(tensor).__name__}{getattr(tensor, 'placements', '')}"


def is_distributed(value: Any) -> bool:
    """Whether ops on it may start collectives of their own accord."""
    return is_wrapper(value) and hasattr(value, "device_mesh")
