"""Keeps the runs of the corpus on disk, so that a change of the rules is judged in seconds."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._inductor.compile_fx import compile_fx

from strideguard.compare.runner import Facts
from strideguard.compare.runs import Run
from strideguard.graphs.backend import Backend
from strideguard.process.errors import Unchecked
from strideguard.replay.function import seeds_for
from strideguard.replay.graph import GraphRunner, Reference
from strideguard.replay.graph_info import GraphInfo
from strideguard.tensors.variation import PLAIN, Variation

from .corpus import Entry

FOLDER = Path(".corpus", torch.__version__)
_MOST_ELEMENTS = 2**14


def _cropped(tensor: Tensor) -> Tensor:
    """Returns rows from all over a large tensor."""
    step = -(-tensor.numel() // _MOST_ELEMENTS)
    return (tensor[::step] if step > 1 else tensor).detach().clone()


@functools.lru_cache(maxsize=1)
def _references(entry: Entry) -> list[tuple[Reference, list[str]]]:
    """Compiles the program, and returns each of its calls with the inputs that need gradients."""
    found = []

    def inductor(gm: torch.fx.GraphModule, examples: Any) -> Callable[..., Any]:
        info = GraphInfo(gm, Backend.behind(inductor), {})
        compiled = compile_fx(gm, examples)

        def run(*args: Any) -> Any:
            named = zip(info.names, args, strict=True)
            trained = [name for name, x in named if getattr(x, "requires_grad", False)]
            found.append((Reference(info, args, compiled), trained))
            return compiled(*args)

        return run

    torch._dynamo.reset()
    torch.manual_seed(0)
    fn, calls = entry.build()
    with torch.set_grad_enabled(entry.has_gradients):
        for call in calls:
            torch.compile(fn, backend=inductor, fullgraph=True, dynamic=False)(*call)
    return found


class Recorded:
    """The runner of a call's forward or backward. It compiles only for a run that is new."""

    def __init__(self, entry: Entry, call: int, is_backward: bool) -> None:
        self.entry, self._call, self.is_backward = entry, call, is_backward
        self._loaded: dict[Any, Any] = {}

    @functools.cached_property
    def _runner(self) -> GraphRunner:
        reference, trained = _references(self.entry)[self._call]
        if not self.is_backward:
            return GraphRunner(reference)
        ends = {name: t for name, t in reference.run().outputs.items() if t.is_floating_point()}
        seeds = dict(zip(ends, seeds_for([*ends.values()]), strict=True))
        return GraphRunner(reference, seeds, trained)

    def _kept(self, what: Any, make: Callable[[], Any]) -> Any:
        key = repr((self.entry[:2], self._call, self.is_backward, what))
        if key not in self._loaded:
            path = FOLDER / hashlib.sha256(key.encode()).hexdigest()[:24]
            if not path.exists():
                made = make()
                FOLDER.mkdir(parents=True, exist_ok=True)
                torch.save(made, path.with_suffix(".draft"))
                path.with_suffix(".draft").replace(path)
            self._loaded[key] = torch.load(path, weights_only=False)
        return self._loaded[key]

    @functools.cached_property
    def facts(self) -> Facts:
        def make() -> Facts:
            facts = self._runner.facts
            return facts._replace(inputs=list(map(_cropped, facts.inputs)))

        return self._kept("facts", make)

    def _run(self, vary: Variation, tested: bool) -> Run:
        vary = vary._replace(only=None)

        def make() -> dict[Any, Tensor]:
            try:
                run = (self._runner.tested if tested else self._runner.eager)(vary)
            except Unchecked:
                return {}
            return {key: _cropped(t) for key, t in run.values.items() if key[0] != "mutation"}

        return Run(dict(self._kept((tuple(vary), tested), make)))

    def eager(self, vary: Variation = PLAIN) -> Run:
        return self._run(vary, tested=False)

    def tested(self, vary: Variation = PLAIN) -> Run:
        return self._run(vary, tested=True)

    def draw_alike(self) -> bool:
        return False
