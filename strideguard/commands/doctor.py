"""`strideguard doctor`: each patch's demo, on stock torch and patched."""

from __future__ import annotations

import argparse
import functools
import json
from typing import NamedTuple

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..activation import registry, selection
from ..patches import NEWEST, PATCHES, torch_version
from ..process.errors import UsageError
from ..process.progress import with_progress
from ._device import device_for

FORMAT = 1
MENDED, SOUND, BROKEN, UNCHECKED = "mended", "not broken here", "STILL BROKEN", "not checked"
_STYLES = {MENDED: "green", SOUND: "dim", BROKEN: "bold red", UNCHECKED: "yellow"}
_SECONDS = 300


class Row(NamedTuple):
    patch: str
    state: str
    reason: str
    stock: str
    patched: str

    @property
    def verdict(self) -> str:
        if self.patched.startswith(UNCHECKED):
            return UNCHECKED
        return BROKEN if self.patched != "ok" else SOUND if self.stock == "ok" else MENDED


def _try(device: str, interpret: bool, task: tuple[str, bool]) -> str:
    from ..checks.demos import symptom
    from ..process.errors import Unchecked

    name, patched = task
    patches = selection.DEFAULT | {name} if patched else frozenset()
    try:
        return (symptom(name, device, patches, interpret) or "ok").partition(":")[0]
    except (Unchecked, ImportError, AttributeError) as error:
        return f"{UNCHECKED}: {error}"


def _news(item: tuple[tuple[str, bool], str]) -> str:
    (name, patched), result = item
    return f"{name}, {'patched' if patched else 'stock'}: {result}"


def examine(names: list[str], device: str, interpret: bool, workers: int) -> list[Row]:
    from ..checks.demos import warm_up
    from ..process.forking import can_fork
    from ..process.isolate import Died, isolated

    with registry.only(frozenset(PATCHES)):
        states = {row.name: row for row in registry.status()}
    if can_fork():
        warm_up(device)
    tasks = [(name, patched) for name in names for patched in (False, True)]
    work = functools.partial(_try, device, interpret)
    results = isolated(work, tasks, _SECONDS, workers, tasks_each=1)
    ended = ((task, r.kind if isinstance(r, Died) else r) for task, r in results)
    seen = dict(with_progress(ended, len(tasks), "demos", _news))
    return [Row(*states[name], seen[name, False], seen[name, True]) for name in names]


def _show(rows: list[Row], where: str) -> None:
    table = Table("patch", "stock torch", "with strideguard", box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        stock = row.stock.partition(":")[0]
        table.add_row(row.patch, Text(stock), Text(row.verdict, _STYLES[row.verdict]))
    console = Console(markup=False, highlight=False)
    console.print(f"torch {torch.__version__}, {where}\n")
    console.print(table)
    console.print()
    for row in rows:
        if row.state != registry.ACTIVE:
            console.print(f"{row.patch} is {row.state}: {row.reason}")
        if row.verdict in (BROKEN, UNCHECKED):
            console.print(f"{row.patch} with the patches on: {row.patched}")
        if PATCHES[row.patch].opt_in:
            console.print(f"{row.patch} is applied only if you ask for it by name.")
    if torch_version() > NEWEST:
        applied = sum(row.state == registry.ACTIVE for row in rows)
        console.print(
            "This torch is newer than {}.{}: ".format(*NEWEST)
            + f"the targets of {applied} patches still match, and they are applied."
        )
    verdicts = [row.verdict for row in rows]
    console.print(
        ", ".join(
            f"{verdicts.count(v)} {v.lower()}" for v in _STYLES if v in verdicts or v == BROKEN
        )
    )


def main(options: argparse.Namespace) -> int:
    device = device_for("cpu" if options.interpret else options.device)
    from ..tensors.limits import cannot_interpret

    if options.interpret and (problem := cannot_interpret()):
        raise UsageError(problem)
    names = [name for name in PATCHES if any(text in name for text in options.k or [""])]
    if not names:
        raise UsageError(f"-k matches no patch. Valid names: {', '.join(PATCHES)}")
    rows = examine(names, device, options.interpret, options.workers)
    where = torch.cuda.get_device_name(device) if device != "cpu" else "CPU"
    _show(rows, f"{where}, Triton kernels interpreted" if options.interpret else where)
    if options.json:
        patches = [{**row._asdict(), "verdict": row.verdict} for row in rows]
        head = {
            "format": FORMAT,
            "torch": torch.__version__,
            "device": where,
            "interpreted": options.interpret,
        }
        options.json.write_text(json.dumps({**head, "patches": patches}, indent=2) + "\n")
    verdicts = {row.verdict for row in rows}
    return int(BROKEN in verdicts or verdicts == {UNCHECKED})
