"""This process among the others of its job. Nothing here is a collective."""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import math
import multiprocessing
import os
import sys
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ..activation import job

_SHARE_OF_A_TIMEOUT = 1 / 4  # the ranks are not in step, and the job needs time too
_UNKNOWN_TIMEOUT = 60  # seconds


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def has_peers() -> bool:
    return _has_group() and dist.get_world_size() > 1


def name() -> str | None:
    """Returns this process's name in the job, or None for a process that is on its own."""
    if _has_group():
        return f"rank {dist.get_rank()}"
    if rank := os.environ.get("RANK") or os.environ.get("SLURM_PROCID"):
        return f"rank {rank}"
    return f"process {os.getpid()}" if multiprocessing.parent_process() else None


def patience() -> float:
    """Returns the seconds for which this process may keep the other ranks waiting."""
    limits = [math.inf]
    for group in dist.distributed_c10d._world.pg_map if has_peers() else ():
        for device in group._device_types:
            timeout = getattr(
                getattr(group._get_backend(device), "options", None), "_timeout", None
            )
            limits.append(timeout.total_seconds() if timeout else _UNKNOWN_TIMEOUT)
    return min(limits) * _SHARE_OF_A_TIMEOUT


def _is_heard(log: logging.Logger, level: int) -> bool:
    """Whether the program has set up logging so that such a record goes anywhere."""
    logger: logging.Logger | None = log
    handlers: list[logging.Handler] = []
    while logger:
        handlers += [each for each in logger.handlers if not isinstance(each, logging.NullHandler)]
        logger = logger.parent if logger.propagate else None
    return log.isEnabledFor(level) and any(level >= handler.level for handler in handlers)


def say(text: str, level: int = logging.WARNING) -> None:
    """Tells the logger `strideguard` or, if nobody would hear that, standard error.

    It is written at once and in one piece, so that ranks do not cut into each other.
    """
    log, text = logging.getLogger("strideguard"), ": ".join(filter(None, [name(), text]))
    if _is_heard(log, level):
        return log.log(level, "%s", text)
    with contextlib.suppress(OSError, ValueError, AttributeError):  # the program has closed it
        sys.stderr.write(f"strideguard: {text}\n")
        sys.stderr.flush()


def place_among_finders(finding: str) -> int:
    """Returns 1 for the first process of the job to come with this finding, 2 for the second, and
    so on.
    """
    key = f"strideguard-{hashlib.sha256(ascii(finding).encode()).hexdigest()}"
    try:
        if has_peers():
            return dist.distributed_c10d._get_default_store().add(key, 1)
        if (folder := job.folder()) is None:
            return 1
        with open(os.path.join(folder, key), "ab", buffering=0) as tally:
            tally.write(b".")
            return tally.tell()
    except (OSError, RuntimeError):  # better told twice than never
        return 1


def hand_in(findings: dict[str, Any]) -> None:
    """Leave this process's findings so far for the first of the job."""
    with contextlib.suppress(OSError):  # they have been told on standard error
        if not job.is_first() and (folder := job.folder()):
            draft = Path(folder, f"{os.getpid()}.draft")
            draft.write_text(json.dumps([name() or f"process {os.getpid()}", findings]))
            draft.replace(draft.with_suffix(".json"))


def handed_in() -> list[tuple[str, dict[str, Any]]]:
    """Returns the findings of the other processes, each after its name."""
    folder = job.folder() if job.is_first() else None
    files = Path(folder).glob("*.json") if folder else ()
    return sorted((tuple(json.loads(file.read_text())) for file in files), key=lambda x: x[0])
