"""Leaves the user's modules, tensors and random numbers as a check found them."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from ..base.layouts import is_strided
from .storage import storage_id
from .subclasses import is_wrapper


def _place(tensor: Tensor) -> Hashable:
    storage = storage_id(tensor)
    return storage, tensor.size(), tensor.stride(), tensor.storage_offset(), tensor.dtype


class _Saved(NamedTuple):
    tensor: Tensor
    kind: type[Tensor]
    data: Tensor


class Places:
    """Where tensors lie, which `.data =`, `resize_` and a lazy module's first call change."""

    def __init__(self) -> None:
        self._saved: dict[int, _Saved] = {}

    def note(self, tensor: Tensor) -> None:
        if id(tensor) not in self._saved and not is_wrapper(tensor):
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                if is_strided(tensor) and torch._C._has_storage(tensor):
                    self._saved[id(tensor)] = _Saved(tensor, type(tensor), tensor.data)

    def forget(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._saved.pop(id(tensor), None)

    def moved(self) -> list[Tensor]:
        with torch._C.DisableTorchFunction():
            return [t for t, _, data in self._saved.values() if _place(t) != _place(data)]

    def restore(self) -> None:
        for tensor in self.moved():
            _, kind, tensor.data = self._saved[id(tensor)]
            tensor.__class__ = kind


def _named_by(fn: Any) -> list[Any]:
    """Returns what a function is, is bound to, closes over or names."""
    found = [fn, getattr(fn, "__self__", None)]
    found += fn.args if isinstance(fn, functools.partial) else ()
    for cell in getattr(fn, "__closure__", None) or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # not yet assigned
            continue
    if hasattr(fn, "__code__") and hasattr(fn, "__globals__"):
        found += [fn.__globals__.get(name) for name in fn.__code__.co_names]
    return found


@dataclass
class Held:
    """The modules and tensors that a function can be seen to reach, without running it."""

    modules: list[nn.Module]
    tensors: list[Tensor]

    @classmethod
    def by(cls, fn: Any, *args: Any) -> Held:
        found = [*_named_by(fn), *(x for a in args if callable(a) for x in _named_by(a))]
        modules = [m for each in found if isinstance(each, nn.Module) for m in each.modules()]
        for module in modules:
            found += (*vars(module).values(), *module._parameters.values())
            found += module._buffers.values()
        return cls(modules, [each for each in found if isinstance(each, Tensor)])

    @functools.cached_property
    def names(self) -> dict[int, str]:
        """Those of the parameters and buffers, by their id."""
        names: dict[int, str] = {}
        for module in self.modules:
            if not names.keys() >= {id(t) for t in (*module.parameters(), *module.buffers())}:
                for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                    names.setdefault(id(tensor), name)
        return names

    @contextmanager
    def kept(self) -> Iterator[Places]:
        """Undo assignments to the modules, changes to their lists and dicts, and moves."""
        holders: list[Any] = [vars(module) for module in self.modules]
        holders += [v for h in holders for v in h.values() if isinstance(v, (dict, list))]
        saved = [holder.copy() for holder in holders]
        kinds, places = list(map(type, self.modules)), Places()
        for tensor in self.tensors:
            places.note(tensor)
        try:
            yield places
        finally:
            places.restore()
            for module, kind in zip(self.modules, kinds, strict=True):
                object.__setattr__(module, "__class__", kind)
            for holder, before in zip(holders, saved, strict=True):
                holder.clear()
                (holder.extend if isinstance(holder, list) else holder.update)(before)


def default_generators(devices: Iterable[torch.device] | None = None) -> list[torch.Generator]:
    """Returns the CPU's generator, and those of these GPUs, or of all."""
    on_gpus = list(torch.cuda.default_generators)  # none before CUDA has started
    if devices is not None:
        on_gpus = [on_gpus[device.index] for device in devices if device.type == "cuda"]
    return [torch.default_generator, *on_gpus]


def _is_on_a_gpu(generator: torch.Generator) -> bool:
    return generator.device.type == "cuda"


def change(generator: torch.Generator, how: Callable[[torch.Generator], object]) -> None:
    """Sets its state or its seed, within `generators_kept`.

    On a GPU, that would also have cuDNN start its RNNs' dropout anew, which no state holds. So it
    is done to a copy, whose state the generator then takes as it does for a CUDA graph.
    """
    if _is_on_a_gpu(generator):
        how(copy := generator.clone_state())
        generator.graphsafe_set_state(copy)
    else:
        how(generator)


def set_state(generator: torch.Generator, state: Tensor) -> None:
    change(generator, lambda each: each.set_state(state))


def set_seed(generator: torch.Generator, seed: int) -> None:
    change(generator, lambda each: each.manual_seed(seed))


@contextmanager
def generators_kept(generators: list[torch.Generator]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        for generator in generators:
            if _is_on_a_gpu(generator):
                stack.callback(generator.graphsafe_set_state, generator.graphsafe_get_state())
                generator.graphsafe_set_state(generator.clone_state())
            else:
                stack.callback(generator.set_state, generator.get_state())
        yield


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    generators = default_generators()
    with generators_kept(generators):
        for generator in generators:
            set_seed(generator, seed)
        random.seed(seed)
        yield
