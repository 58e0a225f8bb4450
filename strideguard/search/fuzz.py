"""Runs random programs in workers, shrinks those that fail, and keeps the results."""

from __future__ import annotations

import argparse
import functools
import logging
import resource
from pathlib import Path
from typing import Any

from ..harness.core.errors import Unchecked
from ..harness.core.isolate import Died, isolated
from ..harness.core.progress import with_progress
from .case import Case
from .causes import Failure, is_the_same
from .findings import SIDES, Finding, is_checked, report
from .generate import generate
from .journal import Journal
from .judge import failure_of
from .shrink import shrink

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


def _in_worker(options: argparse.Namespace, case: Case, side: str) -> Failure | None:
    logging.disable(logging.CRITICAL)
    if options.device == "cpu":
        _limit_memory(options.memory)
    try:
        return failure_of(case, SIDES[side], options.device)
    except Unchecked as why:
        return Failure("unchecked", str(why))


def _try_seed(options: argparse.Namespace, task: tuple[int, str]) -> Failure | None:
    return _in_worker(options, generate(task[0], options.edition), task[1])


def _as_failure(result: Any) -> Failure | None:
    return (
        Failure(result.kind, f"the process ended: {result.how}")
        if isinstance(result, Died)
        else result
    )


def _shrink(options: argparse.Namespace, task: tuple[int, str, Failure]) -> tuple[Case, Failure]:
    seed, side, failure = task
    failures = {(whole := generate(seed, options.edition)): failure}

    def fails(candidate: Case) -> bool:
        work = functools.partial(_in_worker, options, side=side)
        if failure.kind == "hang" or "the process ended" in failure.message:
            found = _as_failure(next(isolated(work, [candidate], options.timeout))[1])
        else:
            found = work(candidate)
        if found and is_the_same(whole, failure, candidate, found):
            failures[candidate] = found
        return candidate in failures

    case = shrink(whole, fails)
    return case, failures[case]


def _finished(journal: Journal, seeds: range) -> dict[int, dict[str, Any]]:
    records = {seed: journal.records.get(seed, {}) for seed in seeds}
    return {seed: record for seed, record in records.items() if record.keys() >= SIDES.keys()}


def _findings(journal: Journal, seeds: range) -> dict[int, Finding]:
    return {
        seed: Finding.of(generate(seed, journal.edition), record)
        for seed, record in _finished(journal, seeds).items()
        if is_checked(record) and any(record[side] for side in SIDES)
    }


def search(options: argparse.Namespace, journal: Journal, seeds: range) -> None:
    tasks = [(s, side) for s in seeds for side in SIDES if side not in journal.records.get(s, {})]
    work = functools.partial(_try_seed, options)
    results = isolated(work, tasks, options.timeout, options.workers, _TASKS_EACH)
    for (seed, side), result in with_progress(results, len(tasks), "compiles"):
        journal.add(seed, **{side: _as_failure(result)})
    wanted = {"all": SIDES, "patched": ["patched"], "none": []}[options.shrink]
    failures = [
        (seed, finding.side, finding.failure)
        for seed, finding in _findings(journal, seeds).items()
        if finding.side in wanted and not finding.shrunk
    ]
    shrink_one = functools.partial(_shrink, options)
    results = isolated(shrink_one, failures, 20 * options.timeout, options.workers, tasks_each=3)
    for (seed, *_), result in with_progress(results, len(failures), "shrinking"):
        if not isinstance(result, Died):
            journal.add(seed, shrunk=result[0].to_dict(), shrunk_failure=result[1])


def summarize(options: argparse.Namespace, journal: Journal, seeds: range) -> int:
    checked = [is_checked(record) for record in _finished(journal, seeds).values()]
    findings = _findings(journal, seeds)
    return report(findings, sum(checked), checked.count(False), options.out, options.device)
