"""Shows how far a long run has come."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

T = TypeVar("T")


def with_progress(
    items: Iterable[T], total: int, label: str, news: Callable[[T], str] = lambda _: ""
) -> Iterator[T]:
    """Yields the items, with a bar on a terminal. No thread: we fork.

    A log gets a line for each tenth, and each item's `news`, which outlast a run that is cut off.
    """
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn())
    plain = not console.is_terminal
    options = {"redirect_stdout": False, "redirect_stderr": False, "transient": True}
    with Progress(*columns, console=console, auto_refresh=False, disable=plain, **options) as bar:  # type: ignore[arg-type]
        task = bar.add_task(label, total=total)
        for done, item in enumerate(items, 1):
            bar.update(task, completed=done, refresh=True)
            if plain and (text := news(item)):
                print(text, file=sys.stderr, flush=True)
            if plain and done * 10 // total > (done - 1) * 10 // total:
                print(f"{label}: {done} of {total}", file=sys.stderr, flush=True)
            yield item
