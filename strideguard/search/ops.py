"""The trials of `check_op`, over the samples that ship with torch."""

from __future__ import annotations

import argparse
import random
import warnings
from typing import Any

import torch

from ..activation import registry, selection
from ..checks.op_trials import Result
from ..compare import fakes
from ..process.errors import log_discarded
from ..process.torch_errors import brief
from ..replay.function import Program
from ..report.reasons import Note, Reason
from ..report.report import Report, add, note
from ..tensors.calls import Call
from ..tensors.copies import copied
from .samples import MODULE, images_for, one_channel, samples_of
from .variants import variants

_IMAGES, _ONE_CHANNEL = 3, 2  # for each op


def _traced_strides(op: Any, call: Call) -> Result:
    """Only strides are compared: the values of some of torch's ops rightly depend on layout."""
    try:
        copy = copied(call)
        with torch.no_grad():
            real = op(*copy[0], **copy[1])
    except Exception as error:
        log_discarded(error, f"{op}, which does not take this layout")
        return Result(checked=False)
    try:
        fault = fakes.first_difference(op, call[0], call[1], real, formats=True)
    except Exception as error:
        return Result(
            notes=[
                Note(Reason.UNSUPPORTED, f"a sample that does not trace: {type(error).__name__}")
            ],
            checked=False,
        )
    if fault or torch.is_grad_enabled():  # op by op, to name the guilty one and to see backward
        inner = Program(op, call, builtins_too=True).watch.wrong_fakes
        return Result(inner or [fault] if fault else inner)
    return Result()


def check_entry(options: argparse.Namespace, name: str) -> Report:
    report, rng = Report(name), random.Random(name)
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
            note(
                report,
                Note(Reason.FAILS_IN_EAGER, "its samples, which fail to build", brief(error)),
            )
            return report
        chosen = rng.sample(samples, min(len(samples), options.samples))
        chosen += samples[:2] if name.startswith(MODULE) else []  # fast paths come first
        chosen += images_for(chosen, samples)[:_IMAGES]
        for op, call in chosen + one_channel(chosen)[:_ONE_CHANNEL]:
            for step, variant, arguments in variants(op, call, rng):
                result = _traced_strides(variant, arguments)
                if result.checked:
                    report.checked.append(step)
                for text in result.notes:
                    note(report, text)
                for fault in result.faults:
                    fault.op = fault.op if str(fault.op).startswith("aten.") else name
                    fault.source = None
                    add(report, fault, step)
    return report
