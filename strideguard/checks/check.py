"""`check`: a function or module, compiled in several ways, against eager."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from ..activation import registry, selection
from ..blame.bisection import blame
from ..blame.cures import cure_of_fakes
from ..blame.trial import trial
from ..process.busy import checking
from ..process.errors import FailsInEager, Unchecked
from ..process.torch_errors import brief, is_out_of_memory
from ..replay.compilers import options_of, uncompiled
from ..replay.function import initialised
from ..replay.setting import SIZES, Setting
from ..report.reasons import Note, Reason
from ..report.report import Fault, Report, add, conclude, note
from ..tensors import derived
from ..tensors.calls import Call, as_call
from ..tensors.layout import Layout
from ..tensors.limits import obstacle, release
from ..tensors.trees import map_tensors, tensors


def _choices(name: str, value: Any, valid: Sequence[Any]) -> list[Any]:
    values = list(value) if isinstance(value, (tuple, list)) else [value]
    if not values or any(v not in valid for v in values):
        raise ValueError(f"{name}={value!r}: give one of {list(valid)}, or a tuple of them")
    return values


def _quick_layouts(call: Call, interpret: bool) -> list[str]:
    """Returns the given layout and the commonest other one.

    Gaps, too, show a Triton kernel's faults.
    """
    images = any(t.dim() > 3 for t in tensors(call))
    other = "channels_last" if images else "permuted"
    dense = all(t.is_contiguous() for t in tensors(call))
    return [derived.GIVEN, other if dense else "contiguous", *(["padded"] if interpret else [])]


def check(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    raise_exception: bool = True,
    more_args: Iterable[Sequence[Any]] = (),
    layouts: str | Sequence[str] | None = None,
    sizes: str | Sequence[str] = "auto",
    padding: bool | Sequence[bool] = False,
    export: bool | Sequence[bool] = False,
    patches: bool | Sequence[bool] | None = None,
    interpret: bool = False,
    strides: bool = True,
    config: Mapping[str, Any] | None = None,
) -> Report:
    """Compare compiled with eager: values, gradients, mutations, output strides and aliasing.

    Each combination of `layouts`, `sizes`, `padding`, `export` and `patches` is compiled afresh.
    Gradients are compared if grad mode is on and an output requires them.

    Args:
        more_args: further argument tuples, passed in order to the same compiled function.
        layouts: "all", or names from docs/harness.md. By default the given one and one other.
        sizes: "auto" (as torch.compile does), "static", "dynamic" or "unbacked" (dimension 0).
        padding: pad strides on a CPU as Inductor does on a GPU.
        export: use torch.export and AOTInductor in place of torch.compile.
        patches: all patches on, or off. By default they stay as they are.
        interpret: generate Triton kernels, and run them in Triton's interpreter on the CPU.
        strides: whether outputs must have eager's strides.
        config: settings of `torch._inductor.config` to compile with. If `fn` is compiled
            already, they go on top of those of its `mode` and `options`.

    Raises:
        LayoutError: there is a fault, or nothing could be checked; unless `raise_exception=False`.
    """
    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(f"fn must be a function or a module, not {type(fn).__name__}")
    fn, config = uncompiled(fn), {**options_of(fn), **(config or {})}
    calls = [as_call(each, kwargs) for each in (args, *more_args)]
    names = _quick_layouts(calls[0], interpret) if layouts is None else derived.choose(layouts)
    chosen = {None: registry.wanted(), True: selection.DEFAULT, False: frozenset()}
    settings = [
        Setting(chosen[on], size, pad, ahead, interpret, config)
        for on, size, pad, ahead in itertools.product(
            _choices("patches", patches, (True, False, None)),
            _choices("sizes", sizes, tuple(SIZES)),
            _choices("padding", padding, (True, False)),
            _choices("export", export, (True, False)),
        )
    ]
    report = Report(getattr(fn, "__qualname__", type(fn).__name__), interpreted=interpret)
    problem = obstacle(calls, interpret, wrappers=True)
    if interpret and any(setting.export for setting in settings):
        problem = "an AOTInductor package cannot be interpreted"
    if problem:
        note(report, Note(Reason.UNSUPPORTED, f"anything, because {problem}"))
    else:
        with checking(), initialised(fn, calls[0]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "strideguard: .* but its fake promised")
            _sweep(report, fn, calls, names, settings, () if strides else ("strides",))
    return conclude(report, raise_exception)


def _sweep(
    report: Report,
    fn: Callable[..., Any],
    calls: list[Call],
    names: list[str],
    settings: list[Setting],
    ignore: tuple[str, ...],
) -> None:
    tried: list[list[Layout]] = []
    blamed: dict[Hashable, Fault] = {}
    for name in names:
        relaid: list[Call] = []  # one layout in memory at a time
        release(calls)
        try:
            relaid = map_tensors(functools.partial(derived.derive, name=name), calls)
        except (MemoryError, RuntimeError) as error:
            reason = Reason.NO_MEMORY if is_out_of_memory(error) else Reason.UNSUPPORTED
            why = "does not fit in memory" if reason is Reason.NO_MEMORY else "cannot be made"
            note(report, Note(reason, f"the {name} layout, which {why}", brief(error)))
            continue
        if (signature := [Layout.of(t) for t in tensors(relaid)]) in tried:
            continue
        tried.append(signature)
        for setting in settings:
            label = f"{name} layout, {setting}"
            try:
                outcome = trial(fn, relaid, setting, ignore)
            except Unchecked as limit:
                note(report, Note(Reason.of(limit), label, limit))
                if name == derived.GIVEN and isinstance(limit, FailsInEager):
                    return
                continue
            if outcome.differences or not outcome.is_random:
                report.checked.append(label)
            for text in outcome.notes:
                note(report, text)
            for fault in outcome.wrong_fakes:
                if (wrong := (fault.kind, fault.op, fault.traced)) not in blamed:
                    blamed[wrong] = fault
                    if fault.traced:
                        fault.cured_by = cure_of_fakes(fn, relaid, setting, outcome)
                add(report, blamed[wrong], label)
            # What follows a wrong fake differs because of it.
            if outcome.differences and not outcome.wrong_fakes:
                first = outcome.differences[0]
                symptom = (first.kind, first.argument, setting.patches)
                if symptom not in blamed:
                    blamed[symptom] = blame(fn, relaid, setting, outcome)
                add(report, blamed[symptom], label)
        if report.interpreted and name not in derived.REPEATING:
            from .kernels import layout_blind_kernel

            if found := layout_blind_kernel(fn, relaid[0]):
                add(report, found, f"{name} layout")
