"""Watches where interpreted kernels read and write, to name the line that misses its tensor."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder

from ...patches._infra import lines
from ...patches._infra.edit import Edit, Function
from ..core import source
from ..core.report import Layout


@dataclass
class Launch:
    """One launch of a user's kernel."""

    name: str
    definition: str | None  # file:line
    layouts: dict[str, Layout]
    first_access: dict[str, str | None]  # of each argument, file:line
    stray: tuple[str, str | None] | None = None  # the argument, and file:line


class _Memory:
    def __init__(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        self.start, self.end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        self.itemsize = tensor.itemsize
        elements = torch.zeros(storage.nbytes() // tensor.itemsize, dtype=torch.bool)
        elements.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).fill_(True)
        self.elements = elements.numpy()


class Launches(list[Launch]):
    _memory: dict[str, _Memory] | None = None
    _current: Launch | None = None

    @contextmanager
    def of(self, fn: Any, arguments: dict[str, Any]) -> Iterator[None]:
        tensors = {name: t for name, t in arguments.items() if isinstance(t, torch.Tensor)}
        self._memory = {name: _Memory(t) for name, t in tensors.items()}
        if where := source.of_function(inspect.unwrap(fn)):  # not one that Inductor has written
            self._current = Launch(
                fn.__name__, where, {n: Layout.of(t) for n, t in tensors.items()}, {}
            )
            del self[:-100]
            self.append(self._current)
        try:
            yield
        finally:
            self._memory = self._current = None

    def _access(self, pointers: Any, mask: Any) -> None:
        if self._memory is None:
            return
        live = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        addresses = pointers.data[live].astype(np.int64)
        inside, on_element = np.zeros((2, len(addresses)), bool)
        touched = None
        for name, memory in self._memory.items():
            here = (addresses >= memory.start) & (addresses < memory.end)
            if here.any():
                touched = touched or name
                inside |= here
                on_element[here] |= memory.elements[
                    (addresses[here] - memory.start) // memory.itemsize
                ]
        launch = self._current
        if launch and touched and touched not in launch.first_access:
            launch.first_access[touched] = lines.here()
        if launch and touched and not on_element.all():
            launch.stray = launch.stray or (touched, lines.here())
        if touched and not inside.all():
            raise IndexError(f"a kernel reaches beyond the memory of {touched}, at {lines.here()}")

    def watch_memory(self, edit: Edit) -> None:
        def load(
            original: Function, builder: Any, ptrs: Any, mask: Any, /, *a: Any, **k: Any
        ) -> Any:
            self._access(ptrs, mask)
            return original(builder, ptrs, mask, *a, **k)

        def store(
            original: Function, builder: Any, ptrs: Any, value: Any, mask: Any, /, *a: Any, **k: Any
        ) -> Any:
            self._access(ptrs, mask)
            return original(builder, ptrs, value, mask, *a, **k)

        edit.wrap(InterpreterBuilder, "create_masked_load", load)
        edit.wrap(InterpreterBuilder, "create_masked_store", store)

    def suspect(self) -> tuple[Launch, str, str | None] | None:
        """The launch, argument and line that missed a tensor, or else first met an unusual one."""
        for launch in self:
            if launch.stray:
                return launch, *launch.stray
        for launch in self:
            for name, line in launch.first_access.items():
                if launch.layouts[name].in_words() != "contiguous":
                    return launch, name, line
        return None
