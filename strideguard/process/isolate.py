"""Runs tasks in other processes, where a segfault or a hang is a result like any other."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import functools
import gc
import math
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, TypeVar

import torch

from . import gpu, torch_errors
from .forking import can_fork, fork
from .payload import CannotIsolate, Needs, Payload
from .threads import THREAD
from .torch_errors import brief

Task = TypeVar("Task")
Done = TypeVar("Done")
Work = Callable[[Any], Any]
_START_UP_SECONDS = 180  # for a new interpreter to import torch and the op's library
_LOOK_SECONDS = 0.5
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


class _Rest:
    """Has a worker let go of its work."""


class _Raised(str):
    """The traceback of an exception in a worker."""


def stage(name: str, seconds: float | None = None) -> None:
    """Says, in a worker, what the task does next, which starts its time limit anew."""
    for pipe in _to_parent:
        pipe.send(_Stage(name, seconds))


def _end_with(parent: int) -> None:
    """Ends this process soon after its parent, however that ends."""

    def look() -> None:
        while os.getppid() == parent:
            time.sleep(_LOOK_SECONDS)
        os._exit(1)

    threading.Thread(target=look, name=THREAD, daemon=True).start()


def _serve(work: Any, pipe: Connection, parent: int) -> None:
    """Works on the parent's tasks.

    A fork has its work. A new interpreter gets it in a payload, and may get more.
    """
    _end_with(parent)
    _to_parent[:] = [pipe]
    faulthandler.disable()  # the parent reports the signal
    with contextlib.suppress(ValueError):  # forked from a thread
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # and it ends its workers
    torch.set_num_threads(1)  # after a fork, OpenMP's pool is gone
    settings = contextlib.ExitStack()
    if work:
        pipe.send(None)
    while True:
        task, result = pipe.recv(), None
        if isinstance(task, _Rest):
            work = None
            settings.close()
            if torch.cuda.is_initialized():
                gc.collect()
                torch.cuda.empty_cache()
            continue
        try:
            if isinstance(task, Payload):
                work = task.open(settings)
            else:
                result = work(task)
            gpu.synchronise()
        except Exception as error:
            is_lost = torch_errors.is_crash(error)
            result = Died("crash", brief(error)) if is_lost else _Raised(traceback.format_exc())
        pipe.send(result)


class _Worker:
    def __init__(self, work: Work | None) -> None:
        """Starts a fork for this work, or else a new interpreter."""
        self.pipe, theirs = multiprocessing.Pipe()
        self.process: subprocess.Popen[bytes] | None = None
        with theirs:
            self._pid = self._fork(work, theirs) if work else self._spawn(theirs.fileno())

    def _fork(self, work: Work, pipe: Connection) -> int:
        parent, pid = os.getpid(), fork()
        if not pid:
            try:
                self.pipe.close()
                _serve(work, pipe, parent)
            finally:
                os._exit(0)
        return pid

    def _spawn(self, pipe: int) -> int:
        program = f"import {__name__} as worker; worker.main({pipe}, {os.getpid()})"
        command = [sys.executable, "-c", program]
        unwatched = {**os.environ, "STRIDEGUARD_WATCH": ""}
        self.process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, pass_fds=[pipe], env=unwatched
        )
        return self.process.pid

    def start(self, task: Any, payload: Payload | None) -> _Worker:
        self.task, self.started, self.done = task, False, 0
        self.enter(_Stage("", _START_UP_SECONDS))
        if payload:
            with contextlib.suppress(ConnectionError):  # the next read tells that it has ended
                self.pipe.send(payload)
        return self

    def give(self, task: Any, seconds: float) -> None:
        self.task, self.started = task, True
        self.enter(_Stage("", seconds))
        self.pipe.send(task)

    def enter(self, stage: _Stage) -> None:
        self.stage, self.deadline = stage, time.monotonic() + (stage.seconds or 0)

    def end(self) -> str:
        os.kill(self._pid, signal.SIGKILL)
        self.pipe.close()
        if self.process:
            status = self.process.wait()
        else:
            status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        return signal.Signals(-status).name if status < 0 else f"exit status {status}"


_resting: list[_Worker] = []  # a new interpreter takes seconds to start, so one is kept
atexit.register(lambda: [worker.end() for worker in _resting])
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resting.clear)


def _hired(work: Work, task: Any, needs: Needs | None) -> _Worker:
    if can_fork():
        return _Worker(work).start(task, None)
    payload = Payload(work, needs or Needs())
    while needs and _resting:
        if not (worker := _resting.pop()).pipe.poll():  # or else it has ended meanwhile
            return worker.start(task, payload)
        worker.end()
    return _Worker(None).start(task, payload)


def _dismiss(worker: _Worker, keep: bool) -> None:
    if keep and worker.process and not _resting:
        worker.pipe.send(_Rest())
        _resting.append(worker)
    else:
        worker.end()


def isolated(
    work: Callable[[Task], Done],
    tasks: Iterable[Task],
    seconds: float,
    workers: int = 1,
    tasks_each: int | None = None,
    needs: Needs | None = None,
) -> Iterator[tuple[Task, Done | Died]]:
    """Yields each task with `work(task)`, or with `Died`, as they finish.

    A worker is replaced when it dies, or after `tasks_each` tasks. Where forking is not safe, it
    is a new interpreter that unpickles `work`; given what the work `needs`, it is kept for the
    next such work.
    """
    hire = functools.partial(_hired, work, needs=needs)
    return _worked_on(tasks, hire, seconds, workers, tasks_each, keep=bool(needs))


def _worked_on(
    tasks: Iterable[Any],
    hire: Callable[[Any], _Worker],
    seconds: float,
    workers: int = 1,
    tasks_each: int | None = None,
    keep: bool = False,
    deadline: float = math.inf,
) -> Iterator[tuple[Any, Any]]:
    """Past the `deadline`, a time of `time.monotonic`, a task counts as a hang."""
    queue = iter(tasks)
    pool: list[_Worker] = []
    try:
        while True:
            while len(pool) < workers and (task := next(queue, _NONE)) is not _NONE:
                pool.append(hire(task))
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
            task, following = worker.task, _NONE
            if isinstance(result, _Raised):
                if not worker.started:
                    raise CannotIsolate(f"a new interpreter met {result.splitlines()[-1]}")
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
                    _dismiss(worker, keep)
            yield task, result
            # Not before: a worker that is ended in a task may hold a lock that processes share.
            if following is not _NONE:
                worker.give(following, seconds)
    finally:
        for worker in pool:
            worker.end()


def beside(work: Work | Payload, steps: int, seconds: float) -> Generator[Any, None, None]:
    """Returns the results of so many calls of the work, or `Died`, for any thread to read.

    Unless it is in a payload, the work goes to a fork, which is made now.
    """
    payload, forked = (work, None) if isinstance(work, Payload) else (None, _Worker(work))

    def hire(task: Any) -> _Worker:
        return (forked or _Worker(None)).start(task, payload)

    done = _worked_on(range(steps), hire, seconds, deadline=time.monotonic() + seconds)
    return (result for _, result in done)


def main(pipe: int, parent: int) -> None:
    with contextlib.suppress(EOFError):  # the parent has ended
        _serve(None, Connection(pipe), parent)
