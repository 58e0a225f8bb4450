"""`strideguard fuzz`: random programs against eager, on stock torch and patched."""

from __future__ import annotations

import argparse
import collections
import functools
import logging
import re
import resource
import warnings
from pathlib import Path
from typing import Any

import torch

from .. import selection
from ..harness.demos import warm_up
from ..harness.isolate import Died, can_fork, isolated
from ..harness.report import Unchecked, count
from ..harness.trial import trial
from ..terminal import device_for, with_progress
from .case import Case
from .causes import Failure, cause, excuse_for
from .generate import generate
from .journal import Journal
from .shrink import shrink

_PATCHES = {"stock": frozenset[str](), "patched": selection.DEFAULT}
# Layouts are settled before C++ is generated, and without vector code that compiles faster.
_QUICK = {"compile_threads": 1, "cpp.simdlen": 1}
_TASKS_EACH = 40  # a worker's memory grows with each compile


@functools.cache
def _limit_memory(gibibytes: int) -> None:
    """Once in each worker: so much more than it has now."""
    status = Path("/proc/self/status")
    if status.exists():
        used = int(status.read_text().partition("VmData:")[2].split()[0]) * 1024
        hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
        limit = used + gibibytes * 2**30
        resource.setrlimit(resource.RLIMIT_DATA, (limit if hard < 0 else min(limit, hard), hard))


def failure_of(case: Case, side: str, device: str) -> Failure | None:
    """Raises Unchecked if the program does not run in eager."""
    with warnings.catch_warnings(), torch.set_grad_enabled(case.grad):
        warnings.simplefilter("ignore")
        with torch._inductor.config.patch(_QUICK):
            outcome = trial(case.function(), case.calls(device), case.setting(_PATCHES[side]))
    lowering = re.search(r"target: (\S+)", str(outcome.error))
    where = f", in the lowering of {lowering[1]}" if lowering else ""
    return next((Failure(f.kind, f.message + where) for f in outcome.differences), None)


def _in_worker(options: argparse.Namespace, case: Case, side: str) -> Failure | None:
    logging.disable(logging.CRITICAL)
    if options.device == "cpu":
        _limit_memory(options.memory)
    try:
        return failure_of(case, side, options.device)
    except Unchecked as why:
        return Failure("unchecked", str(why))


def _try_seed(options: argparse.Namespace, task: tuple[int, str]) -> Failure | None:
    return _in_worker(options, generate(task[0]), task[1])


def _as_failure(result: Any) -> Failure | None:
    return (
        Failure(result.kind, f"the process ended: {result.how}")
        if isinstance(result, Died)
        else result
    )


def _shrink(options: argparse.Namespace, task: tuple[int, str, Failure]) -> tuple[Case, Failure]:
    seed, side, failure = task
    failures = {(case := generate(seed)): failure}

    def fails(candidate: Case) -> bool:
        work = functools.partial(_in_worker, options, side=side)
        if failure.kind == "hang" or "the process ended" in failure.message:
            found = _as_failure(next(isolated(work, [candidate], options.timeout))[1])
        else:
            found = work(candidate)
        if found and found.kind != "unchecked" and found.signature == failure.signature:
            failures[candidate] = found
        return candidate in failures

    case = shrink(case, fails)
    return case, failures[case]


def _worst(record: dict[str, Any]) -> tuple[str, Failure] | None:
    """The failure to report for a program: that with the patches on, if there is one."""
    failures = ((side, Failure(*record[side])) for side in ("patched", "stock") if record[side])
    return next(((side, f) for side, f in failures if f.kind != "unchecked"), None)


def _search(options: argparse.Namespace, journal: Journal, seeds: range) -> None:
    tasks = [
        (s, side) for s in seeds for side in _PATCHES if side not in journal.records.get(s, {})
    ]
    work = functools.partial(_try_seed, options)
    results = isolated(work, tasks, options.timeout, options.workers, _TASKS_EACH)
    for (seed, side), result in with_progress(results, len(tasks), "compiles"):
        journal.add(seed, **{side: _as_failure(result)})
    wanted = {"all": _PATCHES, "patched": ["patched"], "none": []}[options.shrink]
    failures = [
        (seed, *worst)
        for seed in seeds
        if (worst := _worst(journal.records[seed])) and "shrunk" not in journal.records[seed]
        if worst[0] in wanted and not excuse_for(generate(seed), worst[1])
    ]
    shrink_one = functools.partial(_shrink, options)
    results = isolated(shrink_one, failures, 20 * options.timeout, options.workers, tasks_each=3)
    for (seed, *_), result in with_progress(results, len(failures), "shrinking"):
        if not isinstance(result, Died):
            journal.add(seed, shrunk=result[0].to_dict(), shrunk_failure=result[1])


def _report(options: argparse.Namespace, journal: Journal, seeds: range) -> int:
    groups: dict[tuple[str, str], list[tuple[int, Path]]] = collections.defaultdict(list)
    totals: collections.Counter[str] = collections.Counter()
    for seed in seeds:
        record = journal.records.get(seed, {})
        if not record.keys() >= _PATCHES.keys():
            continue
        unchecked = any(record[side] and record[side][0] == "unchecked" for side in _PATCHES)
        totals["unchecked" if unchecked else "programs"] += 1
        if unchecked or not (worst := _worst(record)):
            continue
        (side, failure), case = worst, generate(seed)
        for each in _PATCHES:
            totals[each] += bool(record[each]) and not excuse_for(case, Failure(*record[each]))
        totals["excused"] += bool(record["patched"] and excuse_for(case, failure))
        totals["broken"] += not record["stock"]
        if "shrunk" in record:
            case, failure = Case.from_dict(record["shrunk"]), Failure(*record["shrunk_failure"])
        script = options.out / f"repro_{seed}.py"
        # If stock torch fails the same way, the script is for upstream, and leaves us out.
        same = record["stock"] and Failure(*record["stock"]).signature == failure.signature
        patches = _PATCHES["stock" if same else side]
        script.write_text(
            case.script(": ".join(failure), options.device, patches), encoding="utf-8"
        )
        title = (
            "mended by the patches"
            if side == "stock"
            else "fails either way"
            if record["stock"]
            else "BROKEN BY THE PATCHES"
        )
        groups[title, cause(case, failure, "shrunk" in record)].append((len(case.lines), script))
    for (title, why), members in sorted(groups.items()):
        print(f"{len(members):4}  {title}: {why}\n      {min(members)[1]}")
    print(
        f"torch {torch.__version__}, {count(totals['programs'], 'program')}: layout faults in "
        f"{totals['stock']} on stock torch and {totals['patched']} with the patches, which break "
        f"{totals['broken']}; {totals['excused']} fail for other reasons"
        + (f"; {totals['unchecked']} more could not be checked" if totals["unchecked"] else "")
    )
    return int(bool(totals["patched"] or totals["broken"] or not totals["programs"]))


def main(options: argparse.Namespace) -> int:
    options.device = device_for(options.device)
    journal = Journal(options.out, {"torch": str(torch.__version__), "device": options.device})
    seeds = range(options.seed, options.seed + options.count)
    if can_fork():
        warm_up(options.device)
    try:
        _search(options, journal, seeds)
    except KeyboardInterrupt:
        _report(options, journal, seeds)
        print("Run the same command again to resume.")
        raise
    return _report(options, journal, seeds)
