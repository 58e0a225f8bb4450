"""Listens to the program's own backward, where it goes through one call of a graph.

The call's part of the autograd graph is one node or, with views and under DDP, several. Hooks on
them see what comes in for the results and what goes out for the inputs, and change neither.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..compare.distance import Gap
from ..compare.thresholds import tolerance
from ..intercept import op_interceptors
from ..process.errors import Unchecked
from ..replay import effects
from ..tensors.copies import Copier
from ..tensors.limits import unusual
from ..tensors.storage import same_bytes, storage_id, weak_memory_of

Slot = tuple[int, int]  # a node of the call by its number, and one of its results
Route = str | Slot | None  # to an input, to another such node, or elsewhere
# It is given the incoming gradients, the outgoing ones, and the results that have been overwritten.
Compare = Callable[[dict[str, Tensor], dict[str, Tensor | None], list[str]], None]


def _will_run(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # a leaf that `autograd.grad` was asked for
        return True


@dataclass
class _Wave:
    """Nodes that run because of one another, with all the gradient that passes through them."""

    seeds: dict[str, Tensor] = field(default_factory=dict)
    inner: dict[Slot, Tensor] = field(default_factory=dict)
    found: dict[str, Tensor | None] = field(default_factory=dict)
    waiting: set[int] = field(default_factory=set)
    results: dict[str, tuple[Tensor, Tensor]] | None = None  # their memory, now and before
    unasked: set[str] = field(default_factory=set)
    is_partial: bool = False  # some node is left out, since nobody asks for what lies behind it


class Tap:
    """It is made before the call. Its hooks hold no node, which would keep the graph alive."""

    def __init__(self, inputs: dict[str, Tensor]) -> None:
        trained = {name: t for name, t in inputs.items() if t.requires_grad}
        self._entries = {(t.grad_fn or id(t), t.output_nr): n for n, t in trained.items()}
        self._first = torch.autograd._get_sequence_nr()
        self._given = {storage_id(tensor) for tensor in inputs.values()}
        self._routes: list[list[Route]] = []
        self._ends: dict[Slot, str] = {}
        self._wave = _Wave()

    def attach(
        self,
        results: dict[str, Tensor],
        tape: effects.Tape | None,
        guard: Callable[[], AbstractContextManager[Any]],
        compare: Compare,
    ) -> bool:
        """Returns whether any gradient can come. `results` include the inputs, as they are now."""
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
            return nodes.index(node), slot

        for name, edge in edges.items():
            if isinstance(end := route(*edge), tuple):
                self._ends.setdefault(end, name)
        self._inputs = list(entries.values())
        self._results = {
            n: weak_memory_of(t) for n, t in results.items() if storage_id(t) not in self._given
        }
        self._checks: Any = tape, guard, compare
        for n, node in enumerate(nodes):
            self._routes.append([route(*edge) for edge in node.next_functions])
            node.register_prehook(torch.compiler.disable(functools.partial(self._before, n)))
            node.register_hook(torch.compiler.disable(functools.partial(self._after, n)))
        return bool(nodes)

    def _close(self) -> None:
        self._checks, self._wave = None, _Wave()

    def _step(self, step: Callable[[], None]) -> None:
        with self._checks[1]():
            try:
                step()
            except BaseException:
                self._close()
                raise

    def _before(self, n: int, incoming: tuple[Tensor | None, ...]) -> None:
        if self._checks:
            torch.autograd.Variable._execution_engine.queue_callback(self._close)
            self._step(functools.partial(self._come_in, n, incoming))
        if self._checks:
            op_interceptors.recall()
            effects.switch(self._checks[0])

    def _after(self, n: int, outgoing: tuple[Tensor | None, ...], _: Any) -> None:
        effects.switch(None)
        if self._checks:
            self._step(functools.partial(self._go_out, n, outgoing))

    def _come_in(self, n: int, incoming: tuple[Tensor | None, ...]) -> None:
        if self._wave.results is None:
            now = {name: m for name, find in self._results.items() if (m := find()) is not None}
            self._wave.results = {name: (memory, memory.clone()) for name, memory in now.items()}
        for slot, total in enumerate(incoming):
            if total is None:
                continue
            if problem := unusual("an incoming gradient", total):
                raise Unchecked(problem)
            total, inner = total.detach(), self._wave.inner.pop((n, slot), None)
            if name := self._ends.get((n, slot)):
                self._wave.seeds[name] = Copier()(total) if inner is None else total - inner
            elif inner is None or not Gap(total, inner).is_near(tolerance([total.dtype])):
                raise Unchecked("the program has updated a view that it returned")

    def _go_out(self, n: int, outgoing: tuple[Tensor | None, ...]) -> None:
        wave, node = self._wave, torch._C._current_autograd_node()
        wave.waiting.discard(n)
        flows: list[tuple[Any, Tensor | None]] = []
        for route, (behind, _), grad in zip(
            self._routes[n], node.next_functions, outgoing, strict=True
        ):
            if behind is None:
                continue
            if not _will_run(behind):
                wave.unasked.update([route] if isinstance(route, str) else [])
                wave.is_partial |= isinstance(route, tuple)
            elif route is None and grad is not None:
                raise Unchecked("its gradient goes to the base of an input")
            elif route is not None:
                flows.append((route, grad if grad is None else grad.detach()))
                wave.waiting.update(route[:1] if isinstance(route, tuple) else [])
        for route, grad in flows:
            sums: Any = wave.found if isinstance(route, str) else wave.inner
            if grad is not None and sums.get(route) is not None:
                sums[route] = sums[route] + grad
            elif sums.get(route) is None:  # autograd may update it before the last node has run
                sums[route] = grad.clone() if wave.waiting and grad is not None else grad
        if not wave.waiting:
            self._wave = _Wave()
            names = (
                wave.found
                if wave.is_partial
                else [x for x in self._inputs if x not in wave.unasked]
            )
            spoilt = [n for n, pair in (wave.results or {}).items() if not same_bytes(*pair)]
            if wave.seeds and names:
                self._checks[2](wave.seeds, {name: wave.found.get(name) for name in names}, spoilt)
