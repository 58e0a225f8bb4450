"""What every interceptor of graphs hands on, and how it stands between a graph and its caller."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from torch.fx import GraphModule

from ..graphs.backend import Backend

Code = Callable[..., Any]
ONLY_LOADED = "it is only loaded, without its graph"


class Interposer(Protocol):
    """Of one graph."""

    @property
    def has_fallen_back(self) -> bool: ...

    def take(self, compiled: Code) -> None:
        """Is given the compiled code, once that is there."""

    def wants(self, args: tuple[Any, ...]) -> bool:
        """Whether this call is to go through `call`. It is asked at every one."""

    def call(self, args: tuple[Any, ...]) -> Any: ...


class Listener(Protocol):
    def is_listening(self) -> bool: ...

    def graph(
        self, gm: GraphModule, backend: Backend, sources: Mapping[Any, Any]
    ) -> Interposer | None:
        """Is told of a graph before its compile. `sources` say where its attributes were found."""

    def frame(self, graph: Interposer, where: str, obstacle: str | None) -> Code | None:
        """Is told of the function that a graph was traced from, and of why it may not run again.

        Returns what is to get that function's calls, as `frames.FrameCall`s.
        """

    def compiled_autograd(self) -> None:
        """Is told that backward is about to be compiled into a graph, with its hooks."""

    def unseen(self, subject: str, why: str) -> None:
        """Is told of compiled code that comes without a graph."""

    def guarding(self, subject: str) -> AbstractContextManager[None]:
        """Returns a context that keeps errors of ours out of the program."""


def around(interposer: Interposer | None, compiled: Code) -> Code:
    if interposer is None:
        return compiled
    interposer.take(compiled)
    wants, call = interposer.wants, interposer.call

    def run(*args: Any) -> Any:
        return call(args) if wants(args) else compiled(*args)

    return run


_thread = threading.local()


def is_in_a_backend() -> bool:
    """Whether this thread is compiling a graph that has been handed on, which covers its parts."""
    return getattr(_thread, "is_inside", False)


@contextmanager
def in_a_backend() -> Iterator[None]:
    before, _thread.is_inside = is_in_a_backend(), True
    try:
        yield
    finally:
        _thread.is_inside = before
