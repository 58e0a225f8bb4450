"""Runs random programs in workers, shrinks those that fail, and keeps the results."""

from __future__ import annotations

import argparse
import functools
import logging
import resource
from pathlib import Path
from typing import Any, NamedTuple

from ..process.errors import Unchecked
from ..process.isolate import Died, isolated
from ..process.progress import with_progress
from .case import Case
from .causes import Failure, is_the_same
from .findings import SIDES, Finding, is_checked, report
from .generate import generate
from .harm import against_stock, with_changing_calls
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


def _program(options: argparse.Namespace, seed: int) -> Case:
    return with_changing_calls(seed) if options.harm else generate(seed, options.edition)


def _in_worker(options: argparse.Namespace, case: Case, side: str) -> dict[str, Failure | None]:
    """The failure on each side that it has judged."""
    logging.disable(logging.CRITICAL)
    if options.device == "cpu":
        _limit_memory(options.memory)
    try:
        if options.harm and side == "patched":
            return against_stock(case, options.device, options.timeout)
        return {side: failure_of(case, SIDES[side], options.device)}
    except Unchecked as why:
        return {side: Failure("unchecked", str(why))}


class _Attempt(NamedTuple):
    seed: int
    side: str


class _Found(NamedTuple):
    seed: int
    finding: Finding


class _Shrunk(NamedTuple):
    case: Case
    failure: Failure


def _try_seed(options: argparse.Namespace, task: _Attempt) -> dict[str, Failure | None]:
    return _in_worker(options, _program(options, task.seed), task.side)


def _as_failures(side: str, result: dict[str, Failure | None] | Died) -> dict[str, Failure | None]:
    return {side: Failure.of_death(result)} if isinstance(result, Died) else result


def _shrink(options: argparse.Namespace, task: _Found) -> _Shrunk:
    whole, side, failure = task.finding.case, task.finding.side, task.finding.failure
    failures = {whole: failure}

    def fails(candidate: Case) -> bool:
        work = functools.partial(_in_worker, options, side=side)
        if failure.kind == "hang" or "the process ended" in failure.message:
            sides = _as_failures(side, next(isolated(work, [candidate], options.timeout))[1])
        else:
            sides = work(candidate)
        found, is_no_longer_harm = sides[side], sides.get("stock") and not task.finding.stock
        if found and not is_no_longer_harm and is_the_same(whole, failure, candidate, found):
            failures[candidate] = found
        return candidate in failures

    case = shrink(whole, fails)
    return _Shrunk(case, failures[case])


def _sides_left(options: argparse.Namespace, record: dict[str, Any]) -> list[str]:
    """In a search for harm, stock torch is asked only about what fails with the patches."""
    needed = ["patched"] if options.harm and not record.get("patched") else SIDES
    return [side for side in needed if side not in record]


def _finished(
    options: argparse.Namespace, journal: Journal, seeds: range
) -> dict[int, dict[str, Any]]:
    records = {seed: journal.records.get(seed, {}) for seed in seeds}
    return {seed: record for seed, record in records.items() if not _sides_left(options, record)}


def _findings(options: argparse.Namespace, journal: Journal, seeds: range) -> dict[int, Finding]:
    return {
        seed: Finding.of(_program(options, seed), record)
        for seed, record in _finished(options, journal, seeds).items()
        if is_checked(record) and any(map(record.get, SIDES))
    }


def search(options: argparse.Namespace, journal: Journal, seeds: range) -> None:
    work = functools.partial(_try_seed, options)
    while tasks := [
        _Attempt(seed, side)
        for seed in seeds
        for side in _sides_left(options, journal.records.get(seed, {}))
    ]:
        results = isolated(work, tasks, options.timeout, options.workers, _TASKS_EACH)
        for (seed, side), result in with_progress(results, len(tasks), "compiles"):
            journal.add(seed, **_as_failures(side, result))
    wanted = {"all": SIDES, "patched": ["patched"], "none": []}[options.shrink]
    failures = [
        _Found(seed, finding)
        for seed, finding in _findings(options, journal, seeds).items()
        if finding.side in wanted and not finding.shrunk
    ]
    shrink_one = functools.partial(_shrink, options)
    shrunk = isolated(shrink_one, failures, 20 * options.timeout, options.workers, tasks_each=3)
    for (seed, _), small in with_progress(shrunk, len(failures), "shrinking"):
        if not isinstance(small, Died):
            journal.add(seed, shrunk=small.case.to_dict(), shrunk_failure=small.failure)


def summarize(options: argparse.Namespace, journal: Journal, seeds: range) -> int:
    checked = [is_checked(record) for record in _finished(options, journal, seeds).values()]
    findings = _findings(options, journal, seeds)
    return report(findings, sum(checked), checked.count(False), options)
