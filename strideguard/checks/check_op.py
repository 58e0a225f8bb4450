"""`check_op`: one operator, over many layouts of one sample call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..process.busy import checking
from ..process.forking import can_fork
from ..replay.op_plan import CONTIGUOUS, GRADIENT, Plan, arguments_of, name_of
from ..replay.wrapper import Wrapper
from ..replay.wrapper_plan import WrapperPlan
from ..report.reasons import Note, Reason
from ..report.report import Report, conclude, note
from ..tensors import derived
from ..tensors.calls import as_call, overload_of
from ..tensors.limits import obstacle
from .op_sweep import Sweep
from .op_trials import Trials


def check_op(
    op: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    raise_exception: bool = True,
    layouts: str | Sequence[str] = "all",
    compile: bool = False,
    interpret: bool = False,
    isolate: bool | None = None,
    timeout: float = 60.0,
    contiguous: str | Sequence[str] = (),
) -> Report:
    """Call an op with the same values in other layouts, one argument at a time.

    The fake is compared with the kernel, values and gradients with those of the contiguous call,
    and mutation and aliasing with the schema. A plain function, or the `apply` of an
    autograd.Function, has neither fake nor schema.

    Args:
        layouts: "all", or names from docs/harness.md.
        compile: also compare the compiled op with eager, as `check` does.
        interpret: run the op's Triton kernels in Triton's interpreter, on CPU tensors.
        isolate: make the calls in another process, so that a segfault or a hang is a fault.
            By default that is done for CUDA tensors, whose context a bad access would end,
            and where it is cheap: on Linux without a GPU.
        timeout: the seconds after which one layout counts as a hang, if isolated.
        contiguous: the arguments that callers must pass contiguous, which get no other layout.

    Raises:
        LayoutError: there is a fault, or nothing could be checked; unless `raise_exception=False`.
    """
    __tracebackhide__ = True
    call = as_call(args, kwargs)
    names = derived.choose(layouts)
    op = overload_of(op, call)
    report = Report(name_of(op), interpreted=interpret)
    if isinstance(op, torch._ops.OpOverload) and torch.Tag.needs_contiguous_strides in op.tags:
        names = [name for name in names if name in CONTIGUOUS]
        why = "other layouts, because the op is tagged needs_contiguous_strides"
        note(report, Note(Reason.UNSUPPORTED, why))
    contiguous = [contiguous] if isinstance(contiguous, str) else list(contiguous)
    if unknown := set(contiguous) - {*(valid := [*arguments_of(op, call), GRADIENT])}:
        raise ValueError(f"contiguous={min(unknown)!r}: this call has {', '.join(valid)}")
    if problem := obstacle([call], interpret):
        note(report, Note(Reason.UNSUPPORTED, f"anything, because {problem}"))
        return conclude(report, raise_exception)
    plan = (WrapperPlan if isinstance(op, Wrapper) else Plan)(op, call, names, contiguous)
    for name in plan.described if isinstance(plan, WrapperPlan) else ():
        why = f"other strides of {name}, because the caller passes them as numbers"
        note(report, Note(Reason.UNSUPPORTED, why))
    with checking():
        apart = plan.is_on_gpu or can_fork() if isolate is None else isolate
        Sweep(report, Trials(plan, interpret, timeout), apart).run()
    if compile and report.ok:
        from .check import check

        names = [name for name in names if name in CONTIGUOUS or not contiguous]
        runs = check(
            lambda *a, **k: op(*a, **k),
            *call,
            raise_exception=False,
            layouts=[name for name in names if name not in derived.REPEATING or not plan.written]
            or None,
            interpret=interpret,
        )
        report.faults += runs.faults
        report.checked += [f"compiled: {label}" for label in runs.checked]
        report.not_checked += [gap.of("compiled") for gap in runs.not_checked]
    return conclude(report, raise_exception)
