"""`strideguard ops`: the strides of torch's own ops, traced and in eager."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
from typing import Any

import torch

from ..compare import fakes
from ..process.errors import UsageError
from ..process.forking import can_fork
from ..process.isolate import Died, isolated
from ..process.progress import with_progress
from ..report.report import Fault, Report, count
from ..search.ops import check_entry
from ..search.samples import MODULE, databases
from ._device import device_for

FORMAT = 1


_SECONDS = 300


def _names(options: argparse.Namespace) -> list[str]:
    def wanted(name: str, info: Any) -> bool:
        if name.startswith(MODULE) and not options.modules:
            return False
        supported = info.supported_dtypes(options.device.partition(":")[0])
        return options.dtype in supported and any(text in name for text in options.k or [""])

    names = [name for name, info in databases().items() if wanted(name, info)]
    if not names:
        raise UsageError(
            f"no op of torch's samples takes {options.dtype} and matches {options.k or 'anything'}"
        )
    return names


def _faults_of(report: Report) -> str:
    lines = [report.subject] if report.faults else []
    for fault in report.faults:
        step = fault.seen_with[0] if fault.seen_with else fault.kind
        lines.append(f"  {fault.op}, {step}: {fault.message}")
        if fault.traced and fault.eager:
            lines[-1] += f": {fault.traced.stride}, not {fault.eager.stride}"
    return "\n".join(lines)


def main(options: argparse.Namespace) -> int:
    options.device = device_for(options.device)
    if not isinstance(dtype := getattr(torch, options.dtype, None), torch.dtype):
        raise UsageError(f"torch has no dtype {options.dtype!r}")
    options.dtype = dtype
    names = _names(options)
    can_fork()  # before the first fake tensor can spoil it
    fakes.decomposed_call(torch.neg, (torch.ones(1),), {})  # its imports, once for all workers
    results = isolated(functools.partial(check_entry, options), names, _SECONDS, options.workers)
    ended = (
        Report(name, [Fault(r.kind, f"the worker ended: {r.how}", name)])
        if isinstance(r, Died)
        else r
        for name, r in results
    )
    reports = sorted(with_progress(ended, len(names), "ops", _faults_of), key=lambda r: r.subject)
    faulty = [report for report in reports if report.faults]
    for report in faulty:
        print(_faults_of(report))
    checked = sum(bool(report.checked or report.faults) for report in reports)
    print(
        f"torch {torch.__version__}, {'stock' if options.stock else 'patched'}: {len(faulty)} of "
        f"{count(checked, 'op')} differ from eager; "
        f"{len(reports) - checked} more have no sample with a layout that traces"
    )
    if options.json:
        head = {"format": FORMAT, "torch": torch.__version__, "patched": not options.stock}
        head |= {"device": options.device, "dtype": str(dtype), "backward": options.backward}
        entries = [
            {**dataclasses.asdict(report), "checked": len(report.checked)} for report in reports
        ]
        options.json.write_text(json.dumps({**head, "ops": entries}, indent=2) + "\n")
    return int(bool(faulty))
