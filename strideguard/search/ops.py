"""`strideguard ops`: the trials of `check_op`, over the samples that ship with torch."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
import random
import warnings
from typing import Any

import torch

from .. import registry, selection
from ..cli import UsageError
from ..harness import fakes
from ..harness.copies import copied
from ..harness.isolate import Died, can_fork, isolated
from ..harness.op_steps import GRADIENT, Plan, Step
from ..harness.op_trials import Result
from ..harness.program import Program
from ..harness.report import Fault, Report, add, brief, count, note
from ..terminal import device_for, with_progress
from .samples import MODULE, databases, images_for, one_channel, samples_of

FORMAT = 1
_LAYOUTS = ["permuted", "channels_last", "stepped"]
_STEPS = 7  # for each sample, besides the contiguous one
_IMAGES, _ONE_CHANNEL = 3, 2  # for each op
_SECONDS = 300


def _traced_strides(plan: Plan, step: Step) -> Result:
    """Only strides are compared: the values of some of torch's ops rightly depend on layout."""
    call = plan.arguments(step)
    try:
        copy = copied(call)
        with torch.no_grad():
            real = plan.op(*copy[0], **copy[1])
    except Exception:  # it does not take this layout
        return Result(checked=False)
    try:
        fault = fakes.first_difference(plan.op, call[0], call[1], real, formats=True)
    except Exception as error:
        return Result(
            notes=[f"a sample that does not trace: {type(error).__name__}"], checked=False
        )
    if fault or torch.is_grad_enabled():  # op by op, to name the guilty one and to see backward
        inner = Program(plan.op, call, builtins_too=True).watch.wrong_fakes
        return Result(inner or [fault] if fault else inner)
    return Result()


def check_entry(options: argparse.Namespace, name: str) -> Report:
    report, chance = Report(name), random.Random(name)
    patches = frozenset() if options.stock else selection.DEFAULT
    with (
        registry.only(patches),
        torch.set_grad_enabled(options.backward),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        try:
            samples = samples_of(name, options.device, options.dtype, options.backward)
        except Exception as error:
            note(report, f"its samples, which fail to build: {brief(error)}")
            return report
        chosen = chance.sample(samples, min(len(samples), options.samples))
        chosen += images_for(chosen, samples)[:_IMAGES]
        for op, call in chosen + one_channel(chosen)[:_ONE_CHANNEL]:
            plan = Plan(op, call, _LAYOUTS)
            first, *rest = (step for step in plan.steps if step.argument != GRADIENT)
            for step in [first, *chance.sample(rest, min(len(rest), _STEPS))]:
                result = _traced_strides(plan, step)
                report.checked += [str(step)] * result.checked
                for text in result.notes:
                    note(report, text)
                for fault in result.faults:
                    fault.op = fault.op if str(fault.op).startswith("aten.") else name
                    fault.source = None
                    add(report, fault, str(step))
    return report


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


def main(options: argparse.Namespace) -> int:
    options.device = device_for(options.device)
    if not isinstance(dtype := getattr(torch, options.dtype, None), torch.dtype):
        raise UsageError(f"torch has no dtype {options.dtype!r}")
    options.dtype = dtype
    names = _names(options)
    can_fork()  # before the first fake tensor can spoil it
    fakes.decomposed_call(torch.neg, (torch.ones(1),), {})  # its imports, once for all workers
    results = isolated(functools.partial(check_entry, options), names, _SECONDS, options.workers)
    reports = [
        Report(name, [Fault(r.kind, f"the worker ended: {r.how}", name)])
        if isinstance(r, Died)
        else r
        for name, r in with_progress(results, len(names), "ops")
    ]
    reports.sort(key=lambda report: report.subject)
    faulty = [report for report in reports if report.faults]
    for report in faulty:
        print(report.subject)
        for fault in report.faults:
            strides = (
                f": {fault.traced.stride}, not {fault.eager.stride}"
                if fault.traced and fault.eager
                else ""
            )
            step = fault.seen_with[0] if fault.seen_with else fault.kind
            print(f"  {fault.op}, {step}: {fault.message}{strides}")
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
