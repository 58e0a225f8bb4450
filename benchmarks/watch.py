"""What a watch costs a job. It is part of `make bench`, and exits with 1 if a limit is missed."""

from __future__ import annotations

import functools
import gc
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch._dynamo.utils import counters

from strideguard.activation.selection import DEFAULT
from strideguard.patches._infra.demo import ops
from strideguard.report.findings import Options
from strideguard.watching.history import History
from strideguard.watching.session import SESSIONS, Session

from .bfloat16 import fast_products
from .models import Workload, classifiers
from .timing import build_of, parser_of, seconds, table, watching

STEADY_LIMIT, CHECK_LIMIT, MEMORY_LIMIT = 1.01, 4, 2
_SERIES = 5  # of a graph's first checked calls
_CALLS = 120  # of the tiny op in one run: after these it is left alone
_SETTLING = 10  # runs of them: the first few after a watch has started are a percent or two slower
_SAMPLED = "a small MLP, with its sampled checks"
_EAGER, _AUTOCAST = "eager calls of a tiny custom op", ", bfloat16 autocast"


def _steady(run: Callable[[], Any], budget: float, settling: int = 0) -> float:
    """Watched over unwatched: the median over rounds, in which they take turns at going first."""

    def timed(watched: bool) -> float:
        with watching() if watched else nullcontext():
            for _ in range(settling):
                run()
            return seconds(run)

    rounds: list[float] = []
    end = time.monotonic() + budget
    while time.monotonic() < end or len(rounds) < 6:
        times = {side: timed(side) for side in (len(rounds) % 2 == 0, len(rounds) % 2 == 1)}
        rounds.append(times[True] / times[False])
    return statistics.median(rounds)


def _peak_bytes(run: Callable[[], Any]) -> int:
    """Of the tensors that it allocates."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(itertools.accumulate(size for _, size in changes))


def forget_earlier_checks() -> None:
    """The next one then costs what a graph's first does, and can be timed without the compile."""
    for each in gc.get_objects():
        if type(each) is History:
            each.proven.clear()
            each.faults.clear()


def skips_of(session: Session) -> list[str]:
    """What was not checked, but for the Python around the graphs."""
    return [text for text in session.findings.not_checked if not text.startswith("the Python")]


def added_steps(session: Session, run: Callable[[], Any], eager: Callable[[], Any]) -> float:
    """What a check adds to a compiled step, in eager steps."""
    session.options = Options(compiled_calls=0)
    unchecked = seconds(run)
    session.options = Options(compiled_calls=sys.maxsize)
    return (seconds(run) - unchecked) / seconds(eager)


def _row(work: Workload, budget: float) -> tuple[list[str], bool]:
    def eager() -> Any:
        return torch.autograd.grad(work.fn(*work.args), work.trained)

    with watching(calls=sys.maxsize) as session:
        before = counters["stats"]["unique_graphs"]
        run = build_of(work, DEFAULT).run
        graphs = session.findings.counts["compiled_calls"]  # each has had its first call
        eager()
        series = []
        for _ in range(_SERIES):
            forget_earlier_checks()
            series.append([added_steps(session, run, eager) for _ in range(Options.compiled_calls)])
        forget_earlier_checks()
        peak = _peak_bytes(run)
        added = counters["stats"]["unique_graphs"] - before - graphs
        skipped = skips_of(session)
    check = statistics.median(map(statistics.mean, series))
    first, steady = statistics.median(steps[0] for steps in series), _steady(run, budget)
    unwatched = _peak_bytes(run)
    peaks = " / ".join(f"{n / 2**20:.0f}" for n in (unwatched, peak, _peak_bytes(eager)))
    for text in skipped:
        print(f"not checked: {text}", file=sys.stderr)
    within = steady <= STEADY_LIMIT and check <= CHECK_LIMIT and not (added or skipped)
    within &= peak <= MEMORY_LIMIT * unwatched
    return [work.name, f"{steady:.3f}", f"{check:.1f} / {first:.1f}", str(added), peaks], within


def _row_in_bfloat16(work: Workload, device: str, budget: float) -> tuple[list[str], bool]:
    with fast_products(device) as is_emulated:
        name = f"{work.name}{_AUTOCAST}{' (emulated)' if is_emulated else ''}"
        fn = torch.autocast(device, torch.bfloat16)(work.fn)
        return _row(work._replace(name=name, fn=fn), budget)


def _eager_with_ops(device: str, budget: float) -> tuple[list[str], bool]:
    sense, x = ops().sense, torch.ones(4, 4, device=device)

    def run() -> None:
        for _ in range(_CALLS):
            torch.ops.aten.add.Tensor(sense(x), x)

    steady = _steady(run, budget, _SETTLING)
    return [_EAGER, f"{steady:.3f}", "", "", ""], steady <= STEADY_LIMIT


def _with_samples(device: str, budget: float) -> tuple[list[str], bool]:
    """All the time of one long watch, over that of as many unwatched steps between its own."""
    layers = (each for _ in range(4) for each in (torch.nn.Linear(512, 512), torch.nn.GELU()))
    model, x = torch.nn.Sequential(*layers).to(device), torch.randn(64, 512, device=device)
    work = Workload(
        _SAMPLED, lambda x: model(x).square().mean(), (x,), trained=(*model.parameters(),)
    )
    with watching() as session:
        run, watched, unwatched = build_of(work, DEFAULT).run, 0.0, 0.0
        session.options = Options()
        for _ in range(_SETTLING):
            run()
    with watching() as session:  # whose budget has nothing from the compile
        end = time.monotonic() + 2 * budget
        while time.monotonic() < end:
            watched += seconds(run)
            SESSIONS.remove(session)
            unwatched += seconds(run)
            SESSIONS.append(session)
    # The session has counted the unwatched steps' time as the job's, and so sampled twice as much.
    steady = (watched - session.sampling_seconds / 2) / unwatched
    samples = session.findings.counts["compiled_calls"]
    return [f"{_SAMPLED} ({samples})", f"{steady:.3f}", "", "", ""], steady <= STEADY_LIMIT


def main() -> int:
    parser = parser_of(__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="of timing for each ratio")
    options = parser.parse_args()
    measures: dict[str, Callable[[float], tuple[list[str], bool]]] = {}
    for work in classifiers(options.device):
        measures[work.name] = functools.partial(_row, work)
        measures[work.name + _AUTOCAST] = functools.partial(_row_in_bfloat16, work, options.device)
    measures[_EAGER] = functools.partial(_eager_with_ops, options.device)
    measures[_SAMPLED] = functools.partial(_with_samples, options.device)
    rows = []
    for name in (name for name in measures if options.k in name):
        rows.append(measures[name](options.seconds))
        print(*rows[-1][0], sep=" | ", file=sys.stderr, flush=True)  # for a run that is cut off
    if not rows:
        parser.error(f"-k {options.k!r} matches no program")
    memory = "peak MiB: unwatched / checked / eager"
    cost = "eager steps for a check: mean / first"
    head = "program", "a later step", cost, "added compiles", memory
    table(head, *(row for row, _ in rows))
    within = all(within for _, within in rows)
    print("Every limit is met." if within else "A limit is missed.")
    return int(not within)


if __name__ == "__main__":
    sys.exit(main())
