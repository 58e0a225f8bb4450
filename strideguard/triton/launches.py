"""The launches of users' Triton kernels, interpreted or real. It does not import Triton."""

from __future__ import annotations

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ..base.edit import Edit, Function
from ..process import source
from ..report.report import YOUR_KERNEL, Fault
from ..tensors.derived import contiguous
from ..tensors.layout import Layout

JIT = "triton.runtime.jit"


def is_kernel(value: Any) -> bool:
    """Whether it is a `triton.jit` function, or a tuner around one."""
    return issubclass(type(value), getattr(sys.modules.get(JIT), "KernelInterface", ()))


def _has_dot(function: Any) -> bool:
    """Whether there is a `tl.dot` in the kernel, or in one that it calls."""
    names = function.__code__.co_names
    callees = (getattr(function.__globals__.get(name), "fn", None) for name in names)
    inner = (callee.__code__.co_names for callee in callees if inspect.isfunction(callee))
    return any("dot" in each for each in (names, *inner))


class Miss(NamedTuple):
    """A load or store that is not of its tensor's elements."""

    argument: str
    line: str | None
    message: str
    is_beyond: bool  # the tensor's storage


class Overflow(NamedTuple):
    """An index times a stride of an argument, in 32 bits."""

    argument: str
    dim: int
    stride: int


@dataclasses.dataclass
class Launch:
    name: str
    module: str
    definition: str | None  # file:line
    layouts: dict[str, Layout]
    numbers: set[int]  # its other arguments
    is_interpreted: bool
    has_dot: bool = False
    first_access: dict[str, str | None] = dataclasses.field(default_factory=dict)
    misses: dict[tuple[str, bool], Miss] = dataclasses.field(default_factory=dict)
    overflows: dict[str | None, Overflow] = dataclasses.field(default_factory=dict)  # by line

    @classmethod
    def of(cls, kernel: Any, arguments: dict[str, Any], is_interpreted: bool) -> Launch | None:
        """Describes a launch, or returns None for a kernel that is torch's own."""
        if kernel.fn.__module__.partition(".")[0] == "torch":
            return None
        layouts = {n: Layout.of(t) for n, t in arguments.items() if isinstance(t, torch.Tensor)}
        numbers = {value for value in arguments.values() if type(value) is int}
        fn, where = kernel.fn, source.of_function(kernel.fn)
        return cls(
            fn.__name__, fn.__module__, where, layouts, numbers, is_interpreted, _has_dot(fn)
        )

    def fault(self, miss: Miss) -> Fault:
        kind, fix = "values", "index it by its strides, and mask what lies outside its sizes"
        if miss.is_beyond:
            kind, fix = "crash", "mask the access, or correct its index"
        where, layout = miss.line or self.definition, self.layouts.get(miss.argument)
        return Fault(
            kind, miss.message, self.name, miss.argument, where, layout, owner=YOUR_KERNEL, fix=fix
        )

    def overflow_faults(self) -> Iterator[Fault]:
        for line, (argument, dim, stride) in self.overflows.items():
            most = -(-(2**31) // stride)
            message = (
                f"an offset into {argument} overflows int32 from 2**31 elements on: with this "
                f"stride of {stride:,}, once dimension {dim} is longer than {most:,}"
            )
            fix = "cast the index with .to(tl.int64) before it is multiplied"
            yield Fault("values", message, self.name, argument, line, owner=YOUR_KERNEL, fix=fix)

    def may_gather_from(self, argument: str) -> bool:
        """Whether it is told of a stride of 0. A gather adds an index times the real one itself."""
        strides = self.layouts[argument].stride if argument in self.layouts else ()
        return 0 in strides and self.numbers.issuperset(strides)

    def lacks_strides_of(self, argument: str) -> bool:
        """Whether the kernel was not told how the tensor lies."""
        layout = self.layouts[argument]
        steps = zip(layout.size, layout.stride, contiguous(layout.size).stride, strict=True)
        return any(n > 1 and step != usual and step not in self.numbers for n, step, usual in steps)


class Suspect(NamedTuple):
    launch: Launch
    argument: str
    line: str | None


class Launches(list[Launch]):
    def beyond(self) -> list[Fault]:
        """Returns the accesses that have left a tensor's storage, one for each line."""
        found = [each.fault(m) for each in self for m in each.misses.values() if m.is_beyond]
        return list({fault.source: fault for fault in reversed(found)}.values())[::-1]

    def suspect(self) -> Suspect | None:
        """Returns what missed an unusual tensor, or else was handed one without its strides, or
        with.
        """
        unusual = [
            Suspect(launch, name, launch.first_access.get(name) or launch.definition)
            for launch in self
            for name in (launch.first_access if launch.is_interpreted else launch.layouts)
            if name in launch.layouts and launch.layouts[name].in_words() != "contiguous"
        ]
        for launch, name, _ in unusual:
            for miss in launch.misses.values():
                if miss.argument == name:
                    return Suspect(launch, name, miss.line)
        blind = [each for each in unusual if each.launch.lacks_strides_of(each.argument)]
        return next(iter(blind + unusual), None)


_listeners: list[Callable[[Launch], None]] = []


def tell(launch: Launch | None) -> None:
    if launch:
        for listener in list(_listeners):
            listener(launch)


@contextmanager
def listening(listener: Callable[[Launch], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def recorded() -> Iterator[Launches]:
    launches = Launches()
    with listening(lambda launch: launches.append(launch)):
        yield launches


def arguments_of(kernel: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the kernel's arguments, without the options of the launch, such as `num_warps`."""
    given = {**dict(zip(kernel.arg_names, args, strict=False)), **kwargs}
    return {name: value for name, value in given.items() if name in kernel.arg_names}


def _real(original: Function, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(kernel, *args, **kwargs)
    if not kwargs.get("warmup"):
        tell(Launch.of(kernel, arguments_of(kernel, args, kwargs), is_interpreted=False))
    return result


def observe_real(edit: Edit) -> None:
    """Records real launches. Of a launch on a GPU, only the arguments can be seen."""
    from triton.runtime.jit import JITFunction

    edit.wrap(JITFunction, "run", _real)
