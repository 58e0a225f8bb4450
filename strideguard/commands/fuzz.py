"""`strideguard fuzz`: random programs against eager, on stock torch and patched."""

from __future__ import annotations

import argparse

import torch

from ..checks.demos import warm_up
from ..process.forking import can_fork
from ..search.fuzz import search, summarize
from ..search.journal import Journal
from ._device import device_for


def main(options: argparse.Namespace) -> int:
    options.device = device_for(options.device)
    run = {"torch": str(torch.__version__), "device": options.device}
    journal = Journal(options.out, {**run, "harm": True} if options.harm else run)
    options.edition = journal.edition
    seeds = range(options.seed, options.seed + options.count)
    if can_fork():
        warm_up(options.device)
    try:
        search(options, journal, seeds)
    except KeyboardInterrupt:
        summarize(options, journal, seeds)
        print("Run the same command again to resume.")
        raise
    return summarize(options, journal, seeds)
