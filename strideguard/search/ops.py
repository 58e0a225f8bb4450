"""`strideguard ops`: the trials of `check_op`, over the samples that ship with torch."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import itertools
import json
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import registry, selection
from ..cli import UsageError
from ..harness import fakes, layouts
from ..harness.isolate import Died, can_fork, isolated
from ..harness.op_steps import GRADIENT, Plan, Step
from ..harness.op_trials import Result
from ..harness.program import Call, Program
from ..harness.report import Fault, Report, add, brief, count, note
from ..harness.trees import tensors
from ..terminal import device_for, with_progress

FORMAT = 1
_LAYOUTS = ["permuted", "channels_last", "stepped"]
_STEPS = 7  # for each sample, besides the contiguous one
_SECONDS = 300
Sample = tuple[Callable[..., Any], Call]


@functools.cache
def _databases() -> dict[str, Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            from torch.testing._internal.common_methods_invocations import op_db
            from torch.testing._internal.common_modules import module_db
        except ModuleNotFoundError as error:
            raise UsageError(
                f"torch's samples need a package that is missing: pip install {error.name}"
            ) from error
    return {
        **{info.full_name: info for info in op_db},
        **{f"module {info.name}": info for info in module_db},
    }


def _samples(name: str, device: str, dtype: torch.dtype, grad: bool) -> Iterator[Sample]:
    info = _databases()[name]
    if not name.startswith("module "):
        for sample in info.sample_inputs(
            device, dtype, requires_grad=grad and info.supports_autograd
        ):
            yield info.op, ((sample.input, *sample.args), sample.kwargs)
        return
    for sample in info.module_inputs_func(
        info, device=device, dtype=dtype, requires_grad=grad, training=False
    ):
        if sample.forward_input is not None and not info.is_lazy:
            made = sample.constructor_input
            module = info.module_cls(*made.args, **made.kwargs).to(device, dtype).eval()
            yield module, (sample.forward_input.args, sample.forward_input.kwargs)


def _has_a_layout(sample: Sample) -> bool:
    inputs = tensors(sample[1])
    small = all(t.numel() < 100_000 for t in inputs)
    return (
        small
        and not layouts.obstacle([sample[1]])
        and any(sum(n > 1 for n in t.shape) > 1 for t in inputs)
    )


def _traced_strides(plan: Plan, step: Step) -> Result:
    """Only strides are compared: the values of some of torch's ops rightly depend on layout."""
    call = plan.arguments(step)
    try:
        copy = layouts.copied(call)
        with torch.no_grad():
            real = plan.op(*copy[0], **copy[1])
    except Exception:  # it does not take this layout
        return Result(checked=False)
    try:
        fault = fakes.first_difference(plan.op, call[0], call[1], real)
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
            found = itertools.islice(
                _samples(name, options.device, options.dtype, options.backward), 100
            )
            samples = list(filter(_has_a_layout, found))
        except Exception as error:
            note(report, f"its samples, which fail to build: {brief(error)}")
            return report
        for op, call in chance.sample(samples, min(len(samples), options.samples)):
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
        if name.startswith("module ") and not options.modules:
            return False
        supported = info.supported_dtypes(options.device.partition(":")[0])
        return options.dtype in supported and any(text in name for text in options.k or [""])

    names = [name for name, info in _databases().items() if wanted(name, info)]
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
