"""Compile time with the patches over that without, on a machine whose speed may drift.

A compile takes seconds, and on a shared machine two in a row can differ by a fifth. So the two
sides compile at once, in two processes that take turns on one core, and each counts its CPU time.

CPython maps and unmaps memory whenever its stack crosses the end of a 16 KiB chunk, so the depth
that a compile happens to start at can double its time. Both sides get one chunk that is large
enough.
"""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from threading import Barrier

import torch

from strideguard.activation.selection import DEFAULT

from .models import Workload, workloads
from .timing import STOCK, Build, build_of

_SIDES = (STOCK, DEFAULT)
_QUICK_ROUNDS = 12  # times as many, for a compile of a few tenths of a second


def _in_one_chunk(work: Workload, side: frozenset[str]) -> Build:
    return build_of(work, side)


# Chunks come in powers of two, so a frame of just over 1 MiB leaves as much free behind it.
_in_one_chunk.__code__ = _in_one_chunk.__code__.replace(co_stacksize=2**17)


@contextmanager
def _on_one_core() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


@torch.no_grad()
def _compile_all(first: int, start: Barrier, options: argparse.Namespace) -> dict[str, list[float]]:
    """The process changes sides each round, so that what is peculiar to it cancels."""
    times: dict[str, list[float]] = {}
    try:
        for work in workloads(options.device, options.offline, options.k):
            build_of(work, _SIDES[first])  # imports, and the cache of C++ or Triton binaries
            rounds = options.compiles * (_QUICK_ROUNDS if work.compiles_quickly else 1)
            for turn in range(rounds):
                gc.collect()
                gc.freeze()  # or each compile would pay for scanning what the earlier ones left
                with _on_one_core():
                    start.wait()
                    built = _in_one_chunk(work, _SIDES[(first + turn) % 2])
                times.setdefault(work.name, []).append(built.cpu_seconds)
    except BaseException:
        start.abort()  # or the other process would wait for ever
        raise
    return times


def compile_ratios(options: argparse.Namespace) -> dict[str, list[float]]:
    """For each model, the ratio in each round."""
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(2, spawn) as pool:
        start = manager.Barrier(2)
        jobs = [pool.submit(_compile_all, n, start, options) for n in (0, 1)]
        one, other = (job.result() for job in jobs)
    return {
        name: [
            a / b if turn % 2 else b / a
            for turn, (a, b) in enumerate(zip(one[name], other[name], strict=True))
        ]
        for name in one
    }
