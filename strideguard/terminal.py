"""What the commands share: choosing a device, and showing progress."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from .cli import UsageError
from .patches import OLDEST, torch_version

T = TypeVar("T")


def device_for(name: str | None) -> str:
    if torch_version() < OLDEST:
        raise UsageError("torch {} is older than {}.{}".format(torch.__version__, *OLDEST))
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name.partition(":")[0] not in ("cpu", "cuda"):
        raise UsageError(f"the device must be cpu or cuda, not {name!r}")
    if name != "cpu" and not torch.cuda.is_available():
        raise UsageError(f"--device {name} was given, but torch sees no CUDA device")
    return name


def with_progress(items: Iterable[T], total: int, label: str) -> Iterator[T]:
    """A bar on a terminal, and a line for each tenth in a log. No thread: we fork."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    plain = not console.is_terminal
    options = {"redirect_stdout": False, "redirect_stderr": False, "transient": True}
    with Progress(*columns, console=console, auto_refresh=False, disable=plain, **options) as bar:  # type: ignore[arg-type]
        task = bar.add_task(label, total=total)
        for done, item in enumerate(items, 1):
            bar.update(task, completed=done, refresh=True)
            if plain and done * 10 // total > (done - 1) * 10 // total:
                print(f"{label}: {done} of {total}", file=sys.stderr, flush=True)
            yield item
