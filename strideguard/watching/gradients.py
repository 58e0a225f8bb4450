"""Listens to the program's own backward, where it goes through one call of a graph.

The call's part of the autograd graph is one node or, with views, several. Hooks on
them see what comes in for the results and what goes out for the inputs. They change only the
latter, and only when given right gradients in place of wrong ones.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..compare.distance import Gap
from ..compare.thresholds import tolerance
from ..intercept import op_interceptors
from ..process.errors import Unchecked
from ..replay import effects
from ..replay.graph import Gradients, Seeds
from ..tensors.copies import Copier
from ..tensors.limits import unusual_part
from ..tensors.storage import same_bytes, storage_id, weak_memory_of
from ..tensors.subclasses import kind_of, map_parts, named_parts, parts


class Slot(NamedTuple):
    node: int  # of the call, by its number
    result: int


Route = str | Slot | None  # to an input, to another such node, or elsewhere


class Backward(NamedTuple):
    """One pass of gradients through the call."""

    seeds: Seeds
    found: Gradients
    spoilt: list[str]  # the results and inputs that it has overwritten
    leaving: set[str]  # the inputs whose gradients can still be replaced
    gone: set[str]  # those for which some have left already

    def checked(self, right: Gradients) -> Gradients:
        """Returns these gradients, if the program can be given them."""
        for name, grad in right.items():
            is_missing = name not in self.leaving and any(map(torch.any, parts(grad)))
            if name in self.gone or is_missing:
                raise Unchecked(f"the gradient of {name} can no longer be replaced")
        return right


class Listener(Protocol):
    def guard_backward(self) -> AbstractContextManager[Any]: ...

    def expect_no_backward(self) -> None: ...

    def before_backward(self, seeds: Seeds) -> effects.Tape | None: ...

    def updated_in_backward(self, seeds: Seeds, wanted: Collection[str]) -> set[str]: ...

    def after_backward(self, backward: Backward) -> Gradients | None: ...


_attached: weakref.WeakSet[Tap] = weakref.WeakSet()


def detach_all() -> None:
    for tap in list(_attached):
        tap.detach()


def _will_run(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # a leaf that `autograd.grad` was asked for
        return True


def _is_same(one: Tensor, other: Tensor) -> bool:
    pairs = zip(parts(one), parts(other), strict=True)
    return all(Gap(a, b).is_near(tolerance([a.dtype])) for a, b in pairs)


def _sum(one: Tensor, other: Tensor, alpha: int = 1) -> Tensor:
    """Adds part by part, since an op on two wrappers could start a collective."""
    if kind_of(one) != kind_of(other):
        raise Unchecked("gradients of different types, or placements, meet in it")
    each = iter(parts(other))
    return map_parts(lambda part: part.add(next(each), alpha=alpha), one)


def _in_place_of(wrong: Tensor, right: Tensor | None) -> Tensor:
    return map_parts(torch.zeros_like, wrong) if right is None else right.to(wrong.dtype)


@dataclass
class _Wave:
    """Nodes that run because of one another, with all the gradient that passes through them."""

    seeds: dict[str, Tensor] = field(default_factory=dict)
    inner: dict[Slot, Tensor] = field(default_factory=dict)
    found: dict[str, Tensor | None] = field(default_factory=dict)
    waiting: set[int] = field(default_factory=set)
    results: dict[str, Tensor] | None = None  # copies of their memory, as it was before
    gone: set[str] = field(default_factory=set)
    unasked: set[str] = field(default_factory=set)
    is_partial: bool = False  # some node is left out, since nobody asks for what lies behind it


class Tap:
    """It is made before the call. Its hooks hold no node, which would keep the graph alive."""

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        trained = {name: t for name, t in inputs.items() if t.requires_grad}
        self._entries = {(t.grad_fn or id(t), t.output_nr): n for n, t in trained.items()}
        self._first = torch.autograd._get_sequence_nr()
        self._given = set(map(storage_id, parts(inputs)))
        self._routes: list[list[Route]] = []
        self._ends: dict[Slot, str] = {}
        self._wave = _Wave()

    def attach(
        self, results: dict[str, Tensor], guarded: dict[str, Tensor], listener: Listener
    ) -> bool:
        """Returns whether any gradient can come. `results` include the inputs, as they are now.

        Backward may overwrite no result, and of the `guarded` inputs only those that eager's does.
        """
        if torch._dynamo.compiled_autograd.compiled_autograd_enabled:
            return False
        entries, self._entries = self._entries, {}
        edges = {name: (t.grad_fn, t.output_nr) for name, t in results.items() if t.grad_fn}
        made = range(self._first, torch.autograd._get_sequence_nr())
        nodes: list[Any] = []

        def route(node: Any, slot: int) -> Route:
            edge = (id(node.variable) if hasattr(node, "variable") else node), slot
            if edge in entries or node is None or node._sequence_nr() not in made:
                return entries.get(edge)
            if node not in nodes:
                nodes.append(node)
            return Slot(nodes.index(node), slot)

        for name, edge in edges.items():
            if isinstance(end := route(*edge), Slot):
                self._ends.setdefault(end, name)
        self._inputs = list(entries.values())
        self._results = {
            name: weak_memory_of(part)
            for whole, tensor in results.items()
            for name, part in named_parts(tensor, whole)
            if storage_id(part) not in self._given
        }
        self._results |= {name: weak_memory_of(part) for name, part in guarded.items()}
        self._guarded = set(guarded)
        self._listener: Listener | None = listener
        self._has_corrected = False
        self._hooks = []
        for n, node in enumerate(nodes):
            self._routes.append([route(*edge) for edge in node.next_functions])
            is_code = isinstance(node, torch.autograd.function.BackwardCFunction)
            before = functools.partial(self._before, n, is_code)
            self._hooks.append(node.register_prehook(torch.compiler.disable(before)))
            after = functools.partial(self._after, n)
            self._hooks.append(node.register_hook(torch.compiler.disable(after)))
        self._to_run = set(range(len(nodes)))
        _attached.add(self)
        return bool(nodes)

    def detach(self) -> None:
        if self._listener:
            self._listener.expect_no_backward()
        self._close()
        for hook in self._hooks:
            hook.remove()

    def _close(self) -> None:
        self._listener, self._wave = None, _Wave()
        _attached.discard(self)

    def _end_of_a_pass(self) -> None:
        """A graph that is kept may have more passes, which would be as wrong as a corrected one."""
        self._wave = _Wave()
        if not self._has_corrected:
            self._close()

    def _step(self, step: Callable[[Listener], Any]) -> Any:
        if listener := self._listener:
            with listener.guard_backward():
                try:
                    return step(listener)
                except BaseException:
                    self._close()
                    raise
        return None

    def _before(self, n: int, is_code: bool, incoming: tuple[Tensor | None, ...]) -> None:
        if self._listener:
            torch.autograd.Variable._execution_engine.queue_callback(self._end_of_a_pass)
        self._step(lambda _: self._come_in(n, incoming))
        if is_code and (tape := self._step(lambda each: each.before_backward(self._wave.seeds))):
            op_interceptors.recall()
            effects.switch(tape)

    def _after(self, n: int, outgoing: tuple[Tensor | None, ...], incoming: Any) -> Any:
        effects.switch(None)
        if self._to_run == {n}:
            self._step(lambda _: self._drop_copies(n, incoming))
        replaced = self._step(functools.partial(self._go_out, n, outgoing))
        self._to_run.discard(n)
        if not (self._to_run or self._has_corrected):  # which frees the copies of its inputs
            self._close()
        return replaced

    def _living(self) -> dict[str, Tensor]:
        """Returns the memory of the results that are still there. None is kept: a CUDA graph
        expects each to be freed just when it was while the graph was recorded.
        """
        return {name: now for name, find in self._results.items() if (now := find()) is not None}

    def _come_in(self, n: int, incoming: tuple[Tensor | None, ...]) -> None:
        if self._wave.results is None:
            self._wave.results = {name: now.clone() for name, now in self._living().items()}
        for slot, total in enumerate(incoming):
            if total is None:
                continue
            if problem := unusual_part("an incoming gradient", total):
                raise Unchecked(problem)
            total, inner = total.detach(), self._wave.inner.pop(Slot(n, slot), None)
            if name := self._ends.get(Slot(n, slot)):
                self._wave.seeds[name] = (
                    Copier()(total) if inner is None else _sum(total, inner, -1)
                )
            elif inner is None or not _is_same(total, inner):
                raise Unchecked("the program has updated a view that it returned")

    def _drop_copies(self, n: int, incoming: tuple[Tensor | None, ...]) -> None:
        """Uses the last node's own incoming gradients, if it has left them as they were."""
        seeds = self._wave.seeds
        for slot, grad in enumerate(incoming):
            name = self._ends.get(Slot(n, slot), "")
            if type(grad) is Tensor and name in seeds and torch.equal(grad, seeds[name]):
                seeds[name] = grad.detach()

    def _go_out(self, n: int, outgoing: tuple[Tensor | None, ...], listener: Listener) -> Any:
        """Returns None, or the gradients that are to go out in place of these."""
        wave, node = self._wave, torch._C._current_autograd_node()
        wave.waiting.discard(n)
        flows: list[tuple[str | Slot, Tensor | None]] = []
        for route, (behind, _), grad in zip(
            self._routes[n], node.next_functions, outgoing, strict=True
        ):
            if behind is None:
                continue
            if not _will_run(behind):
                wave.unasked.update([route] if isinstance(route, str) else [])
                wave.is_partial |= isinstance(route, Slot)
            elif route is None and grad is not None:
                raise Unchecked("its gradient goes to the base of an input")
            elif route is not None:
                flows.append((route, grad if grad is None else grad.detach()))
                wave.waiting.update([route.node] if isinstance(route, Slot) else [])
        for route, grad in flows:
            sums: Any = wave.found if isinstance(route, str) else wave.inner
            if grad is not None and sums.get(route) is not None:
                sums[route] = _sum(sums[route], grad)
            elif sums.get(route) is None:  # autograd may update it before the last node has run
                sums[route] = grad.clone() if wave.waiting and grad is not None else grad
        leaving = {route for route, grad in flows if isinstance(route, str) and grad is not None}
        if wave.waiting:
            wave.gone |= leaving
            return None
        self._wave, results = _Wave(), wave.results or {}
        names = [x for x in self._inputs if x not in wave.unasked]
        found = {name: wave.found.get(name) for name in (wave.found if wave.is_partial else names)}
        if not (wave.seeds and found):
            return None
        living = self._living().items()
        spoilt = [n for n, now in living if n in results and not same_bytes(now, results[n])]
        if self._guarded.intersection(spoilt):
            meant = listener.updated_in_backward(wave.seeds, list(found))
            spoilt = [name for name in spoilt if name not in meant]
        if not spoilt:
            results.clear()
        right = listener.after_backward(Backward(wave.seeds, found, spoilt, leaving, wave.gone))
        if right is None:
            return None
        self._has_corrected = True
        for name, now in living:
            if name in spoilt:
                now.copy_(results[name])
        # An input that the node has twice gets all of its gradient through the first.
        replaced = list(outgoing)
        for slot, (route, grad) in enumerate(zip(self._routes[n], outgoing, strict=True)):
            if isinstance(route, str) and grad is not None:
                replaced[slot] = _in_place_of(grad, right.pop(route, None))
        return tuple(replaced)
