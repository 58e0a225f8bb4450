"""`check_op`: one operator, over many layouts of one sample call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ...patches._infra import lines
from ..core import fakes, repro
from ..core import layouts as derived
from ..core.busy import checking
from ..core.calls import as_call, overload_of
from ..core.isolate import CannotIsolate, Died, can_fork, isolated
from ..core.limits import obstacle
from ..core.report import Report, add, conclude, note
from .steps import EVERY, GRADIENT, Plan, Step
from .trials import Result, kernel_fault, try_step

# A kernel that the tag promises dense rows may still meet an offset.
_CONTIGUOUS = ["contiguous", "offset"]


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
) -> Report:
    """Call an op with the same values in other layouts, one argument at a time.

    The fake is compared with the kernel, values and gradients with those of the contiguous call,
    and mutation and aliasing with the schema. A plain function has neither fake nor schema.

    Args:
        layouts: "all", or names from docs/harness.md.
        compile: also compare the compiled op with eager, as `check` does.
        interpret: run the op's Triton kernels in Triton's interpreter, on CPU tensors.
        isolate: make the calls in another process, so that a segfault or a hang is a fault.
            By default that is done where it is cheap: on Linux without a GPU.
        timeout: the seconds after which one layout counts as a hang, if isolated.

    Raises:
        LayoutError: there is a fault, or nothing could be checked; unless `raise_exception=False`.
    """
    __tracebackhide__ = True
    call = as_call(args, kwargs)
    names = derived.choose(layouts)
    op = overload_of(op, call)
    report = Report(getattr(op, "__qualname__", None) or str(op), interpreted=interpret)
    if isinstance(op, torch._ops.OpOverload):
        report.subject = str(op)
        if torch.Tag.needs_contiguous_strides in op.tags:
            names = [name for name in names if name in _CONTIGUOUS]
            note(report, "other layouts, because the op is tagged needs_contiguous_strides")
    if problem := obstacle([call], interpret):
        note(report, f"anything, because {problem}")
        return conclude(report, raise_exception)
    plan = Plan(op, call, names)
    work = functools.partial(try_step, plan, interpret)
    apart = can_fork() if isolate is None else isolate
    with checking():
        _collect(
            report, plan, _isolated(report, plan, work, timeout) if apart else map(work, plan.steps)
        )
    if compile and report.ok:
        from ..compiled.check import check

        runs = check(
            lambda *a, **k: op(*a, **k),
            *call,
            raise_exception=False,
            layouts=[name for name in names if name != "broadcast" or not plan.written] or None,
            interpret=interpret,
        )
        report.faults += runs.faults
        report.checked += [f"compiled: {label}" for label in runs.checked]
        report.not_checked += [f"compiled: {text}" for text in runs.not_checked]
    return conclude(report, raise_exception)


@functools.cache
def _warm_up() -> None:
    """Import in this process what each forked one would otherwise import again."""
    import torch._dynamo

    fakes.fake_call(torch.add, (torch.ones(1), 1), {})


def _isolated(
    report: Report, plan: Plan, work: Callable[[Step], Result], timeout: float
) -> Iterator[Result | Died]:
    def prelude() -> str:
        return repro.script("Defines the op", repro.definitions([plan.op] * plan.has_schema))

    _warm_up()
    done = 0
    try:
        for _, result in isolated(work, plan.steps, timeout, prelude=prelude):
            done += 1
            yield result
    except CannotIsolate as error:
        note(report, f"segfaults and hangs, because the op ran in this process: {error}")
        yield from map(work, plan.steps[done:])


def _collect(report: Report, plan: Plan, results: Iterator[Result | Died]) -> None:
    here = lines.here()
    for step, result in zip(plan.steps, results, strict=True):
        if isinstance(result, Died):
            what = "hangs" if result.kind == "hang" else "kills the process"
            fault = kernel_fault(plan, step, result.kind, f"the op {what}: {result.how}")
            if step.argument != GRADIENT:
                fault.repro = repro.of_call(plan.op, *plan.arguments(step), fault)
            result = Result([fault])
        if result.checked:
            report.checked.append(str(step))
        for text in result.notes:
            note(report, text)
        for fault in result.faults:
            fault.source = fault.source or here
            if fault.argument == EVERY and any(f.kind == fault.kind for f in report.faults):
                continue  # an argument has been named for it already
            add(report, fault, str(step))
        if not report.checked and Step(derived.GIVEN) not in plan.steps:
            return  # it fails on the sample itself
