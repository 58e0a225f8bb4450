"""Compiling under a choice of patches, watching, and timing as ratios within one run."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from strideguard.activation import registry
from strideguard.checks.demos import generated_code
from strideguard.replay.compilers import Compiled
from strideguard.replay.setting import Setting
from strideguard.report.findings import Options
from strideguard.watching import monitor
from strideguard.watching.session import Session

from .models import Workload

STOCK: frozenset[str] = frozenset()


class Build(NamedTuple):
    run: Callable[[], Any]
    seconds: float
    cpu_seconds: float
    source: str


def parser_of(description: str | None) -> argparse.ArgumentParser:
    """With the options that the timed benchmarks share."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("-k", default="", metavar="TEXT", help="only programs named with this")
    return parser


@contextmanager
def watching(calls: int = Options.compiled_calls) -> Iterator[Session]:
    session = Session(Options(compiled_calls=calls, sampled=True), on_fault="raise")
    end = monitor.start(session)
    try:
        yield session
    finally:
        end()


def seconds(run: Callable[[], Any]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - start


def build(
    fn: Callable[..., Any],
    args: Sequence[Any],
    patches: frozenset[str],
    sizes: str = "static",
    trained: Sequence[torch.Tensor] = (),
    fullgraph: bool = True,
    **config: Any,
) -> Build:
    """Compile with the graph caches off, and make the first call, backward too if `trained`."""
    compiled = Compiled(fn, Setting(patches, sizes, fullgraph=fullgraph))

    def run() -> Any:
        with torch.set_grad_enabled(bool(trained)):
            result = compiled(*args)
        return torch.autograd.grad(result, trained, allow_unused=True) if trained else result

    torch._subclasses.FakeTensorMode.cache_clear()
    with (
        registry.only(patches),
        torch._dynamo.config.patch(recompile_limit=64),
        torch._inductor.config.patch(fx_graph_cache=False, **config),
        torch._functorch.config.patch(enable_autograd_cache=False),
        generated_code() as sources,
    ):
        before = time.process_time()
        took = seconds(run)
        used = time.process_time() - before
    return Build(run, took, used, "\n".join(sources))


def build_of(work: Workload, patches: frozenset[str]) -> Build:
    return build(work.fn, work.args, patches, work.sizes, work.trained, work.fullgraph)


def ratios(runs: Mapping[str, Callable[[], Any]], budget: float) -> dict[str, float]:
    """Each one's time over the first one's: the median over rounds, in which they take turns."""
    names, rounds = list(runs), []
    for run in runs.values():
        run()
    end = time.monotonic() + budget
    while len(rounds) < 10 or time.monotonic() < end:
        shift = len(rounds) % len(names)
        rounds.append({name: seconds(runs[name]) for name in names[shift:] + names[:shift]})
    return {name: statistics.median(r[name] / r[names[0]] for r in rounds) for name in names}


def table(*rows: Sequence[Any]) -> None:
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)
