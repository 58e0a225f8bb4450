"""Runs tasks in other processes, where a segfault or a hang is a result like any other."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import io
import math
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import torch

Work = Callable[[Any], Any]
_START_UP_SECONDS = 180  # for a new interpreter to import torch and the op's library
_NONE = object()
_to_parent: list[Connection] = []


@dataclass
class Died:
    kind: str  # crash or hang
    how: str
    during: str = ""  # the task's last `stage`


class _Stage(NamedTuple):
    name: str
    seconds: float | None


class CannotIsolate(Exception):
    """The work cannot be carried over to a new interpreter."""


class _Raised(str):
    """The traceback of an exception in a worker."""


def _fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        return os.fork()


def _a_backward() -> None:
    with torch.inference_mode(False), torch.enable_grad():
        torch.ones((), requires_grad=True, device="cpu").neg().backward()


@functools.cache
def can_fork() -> bool:
    """Neither CUDA nor autograd's device threads survive a fork.

    The first backward starts those threads if it sees a device, and to a CUDA build of torch a
    fake tensor mode looks like one. So ask early: the answer holds for the life of the process.
    """
    if sys.platform != "linux" or torch.accelerator.is_available():
        return False
    _a_backward()
    if pid := _fork():
        return os.waitpid(pid, 0)[1] == 0
    try:
        _a_backward()
        os._exit(0)
    finally:
        os._exit(1)


def stage(name: str, seconds: float | None = None) -> None:
    """In a worker, say what the task does next, which starts its time limit anew."""
    for pipe in _to_parent:
        pipe.send(_Stage(name, seconds))


def _serve(work: Work, pipe: Connection) -> None:
    _to_parent[:] = [pipe]
    faulthandler.disable()  # the parent reports the signal
    with contextlib.suppress(ValueError):  # forked from a thread
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # and it ends its workers
    torch.set_num_threads(1)  # after a fork, OpenMP's pool is gone
    pipe.send(None)
    while True:
        task = pipe.recv()
        try:
            result = work(task)
        except Exception:
            result = _Raised(traceback.format_exc())
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # after a bad access this raises, and so ends the worker
        pipe.send(result)


def _spawn(work: Work, pipe: Connection, prelude: str) -> subprocess.Popen[bytes]:
    payload = io.BytesIO()
    try:
        torch.save(work, payload)  # unlike pickle, it keeps shared storage
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise CannotIsolate(str(error)) from error
    with tempfile.TemporaryFile() as parcel:
        pickle.dump((sys.path, prelude, payload.getvalue(), pipe.fileno()), parcel)
        parcel.seek(0)
        command = [sys.executable, "-c", f"import {__name__} as worker; worker.main()"]
        unwatched = {**os.environ, "STRIDEGUARD_WATCH": ""}
        return subprocess.Popen(command, stdin=parcel, pass_fds=[pipe.fileno()], env=unwatched)


class _Worker:
    def __init__(self, work: Work, task: Any, prelude: Callable[[], str]) -> None:
        self.task, self.started, self.done = task, False, 0
        self.enter(_Stage("", _START_UP_SECONDS))
        self.pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = None if can_fork() else _spawn(work, theirs, prelude())
            self._pid = self._process.pid if self._process else self._fork(work, theirs)

    def _fork(self, work: Work, pipe: Connection) -> int:
        pid = _fork()
        if not pid:
            try:
                self.pipe.close()
                _serve(work, pipe)
            finally:
                os._exit(0)
        return pid

    def give(self, task: Any, seconds: float) -> None:
        self.task, self.started = task, True
        self.enter(_Stage("", seconds))
        self.pipe.send(task)

    def enter(self, stage: _Stage) -> None:
        self.stage, self.deadline = stage, time.monotonic() + (stage.seconds or 0)

    def end(self) -> str:
        os.kill(self._pid, signal.SIGKILL)
        self.pipe.close()
        if self._process:
            status = self._process.wait()
        else:
            status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        return signal.Signals(-status).name if status < 0 else f"exit status {status}"


def isolated(
    work: Work,
    tasks: Iterable[Any],
    seconds: float,
    workers: int = 1,
    tasks_each: int | None = None,
    prelude: Callable[[], str] = str,
    deadline: float = math.inf,
) -> Iterator[tuple[Any, Any]]:
    """Each task with `work(task)`, or with `Died`, as they finish.

    A worker is replaced when it dies, or after `tasks_each` tasks. Where forking is not safe, it
    is a new interpreter, which runs `prelude()` and then unpickles `work`. Past the
    `deadline`, a time of `time.monotonic`, a task counts as a hang.
    """
    queue = iter(tasks)
    pool: list[_Worker] = []
    try:
        while True:
            while len(pool) < workers and (task := next(queue, _NONE)) is not _NONE:
                pool.append(_Worker(work, task, prelude))
            if not pool:
                return
            worker = min(pool, key=lambda w: w.deadline)
            left = min(worker.deadline, deadline if worker.started else math.inf) - time.monotonic()
            ready = wait([w.pipe for w in pool], max(0, left))
            worker = next((w for w in pool if w.pipe in ready), worker)
            try:
                how = f"no result after {worker.stage.seconds:.4g} s"
                result = worker.pipe.recv() if ready else Died("hang", how)
            except (EOFError, ConnectionError):
                result = Died("crash", "")
            if isinstance(result, _Stage):
                worker.enter(_Stage(result.name, result.seconds or seconds))
                continue
            task = worker.task
            if isinstance(result, _Raised):
                raise RuntimeError(f"in a worker process:\n{result}")
            if isinstance(result, Died):
                pool.remove(worker)
                status = worker.end()
                result.how, result.during = result.how or status, worker.stage.name
                if not worker.started:
                    raise CannotIsolate("a new interpreter could not load it")
            elif not worker.started:
                worker.give(task, seconds)
                continue
            else:
                worker.done += 1
                if worker.done == tasks_each or (following := next(queue, _NONE)) is _NONE:
                    pool.remove(worker)
                    worker.end()
                else:
                    worker.give(following, seconds)
            yield task, result
    finally:
        for worker in pool:
            worker.end()


def main() -> None:
    sys.path[:], prelude, payload, descriptor = pickle.load(sys.stdin.buffer)
    with tempfile.TemporaryDirectory() as folder:  # Triton reads a kernel's source from its file
        with open(os.path.join(folder, "strideguard_prelude.py"), "w", encoding="utf-8") as file:
            file.write(prelude)
        sys.path.append(folder)
        __import__("strideguard_prelude")
        work = torch.load(io.BytesIO(payload), weights_only=False)
    _serve(work, Connection(descriptor))
