"""A fork leaves alone what belongs to its parent."""

import contextlib
import gc
import multiprocessing
import tempfile
import time
from pathlib import Path

import pytest

from strideguard.process.forking import can_fork
from strideguard.process.isolate import isolated


def test_a_fork_does_not_finalize_its_parents_garbage(tmp_path):
    if not can_fork():
        pytest.skip("this process cannot fork")
    gc.disable()
    try:
        cycle = [tempfile.TemporaryDirectory(dir=tmp_path)]
        cycle.append(cycle)
        folder = Path(cycle[0].name)
        del cycle
        ((_, collected),) = isolated(gc.collect, [2], 60)
        assert isinstance(collected, int) and folder.exists() and not gc.isenabled()
    finally:
        gc.enable()
    assert list(isolated(lambda _: gc.isenabled(), [0], 60)) == [(0, True)] and gc.isenabled()


def test_a_worker_is_not_ended_while_it_holds_a_lock():
    lock = multiprocessing.Lock()

    def work(seconds):
        with lock:
            time.sleep(seconds)

    with contextlib.closing(isolated(work, [0, 60], 120)) as results:
        next(results)
        time.sleep(0.5)  # in which it would have begun the second task
    assert lock.acquire(block=False)
