"""One step of `check_op`: the call, against its fake, its schema and the contiguous call."""

from __future__ import annotations

import functools
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..core import closeness, fakes, repro, schema, source, state
from ..core.copies import Copier, Variation
from ..core.errors import Unchecked
from ..core.layouts import GIVEN, derive, layout_for
from ..core.limits import is_out_of_memory
from ..core.observer import Observer, Watch
from ..core.program import seeds_for
from ..core.report import YOUR_KERNEL, Fault, Layout, brief
from ..core.runs import Run
from ..core.trees import map_tensors, named_tensors, tensors
from .steps import GRADIENT, Plan, Step

_FIX = "read it by its strides, or call .contiguous() on it first, or raise an error for it"


@dataclass
class Result:
    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    checked: bool = True


@dataclass
class _Run:
    inputs: dict[str, Tensor]
    before: dict[str, Tensor]  # each input's memory
    results: Any = None
    seeds: list[Tensor] | None = None
    values: dict[tuple[str, str], Tensor] = field(default_factory=dict)
    plain: dict[str, Any] = field(default_factory=dict)  # results that are no tensors
    wrong_fakes: list[Fault] = field(default_factory=list)  # of the ops that backward calls


def kernel_fault(
    plan: Plan, step: Step, kind: str, message: str, argument: str | None = None, fix: str = _FIX
) -> Fault:
    argument = argument or step.argument
    tensor = plan.inputs(plan.arguments(step)).get(argument)
    name, code = getattr(plan.op, "__qualname__", None), plan.op
    if plan.has_schema:
        in_backward = kind == "gradient" or argument == GRADIENT
        name, code = (
            str(plan.op),
            (source.backward_of if in_backward else source.kernel_of)(plan.op),
        )
    layout = None if tensor is None else Layout.of(tensor)
    where = source.of_function(code)
    return Fault(kind, message, name, argument, where, layout, owner=YOUR_KERNEL, fix=fix)


def try_step(plan: Plan, interpret: bool, step: Step) -> Result:
    scope: Any = nullcontext()
    if interpret:
        from ..triton.interpreter import interpreting

        scope = interpreting()
    try:
        with scope as launches:
            return _Trial(plan, step, launches).result()
    except Exception as error:
        cause = "" if _is_a_limit(error) else "the check itself failed: "
        return Result(notes=[f"{step}: {cause}{brief(error)}"], checked=False)


def _is_a_limit(error: Exception) -> bool:
    return is_out_of_memory(error) or isinstance(error, Unchecked)


class _Trial:
    def __init__(self, plan: Plan, step: Step, launches: Any) -> None:
        self.plan, self.step, self.launches = plan, step, launches
        self.op, self.call = plan.op, plan.arguments(step)
        self.fault = functools.partial(kernel_fault, plan, step)
        self.notes: list[str] = []

    def _run(self, dense: bool, seed: int = 0, widen: torch.dtype | None = None) -> _Run:
        copier, names = Copier(Variation(widen)), iter(self.plan.names)

        def fresh(tensor: Tensor) -> Tensor:
            grad = next(names) not in self.plan.written and tensor.requires_grad
            tensor = derive(tensor, "contiguous") if dense else tensor
            return copier(tensor.detach()).requires_grad_(grad)

        call = map_tensors(fresh, self.call)
        inputs = self.plan.inputs(call)
        run = _Run(inputs, {name: schema.memory_of(t).clone() for name, t in inputs.items()})
        own = [arg for arg in (*call[0], *call[1].values()) if isinstance(arg, torch.Generator)]
        with state.generators_kept(own), state.seeded(seed):
            run.results = self.op(*call[0], **call[1])
        outputs = dict(named_tensors(run.results, "result"))
        shown = Run.of({}, run.results, "result").detached()
        run.values.update(shown.values)
        run.plain = shown.plain
        self.notes += shown.not_compared
        run.values.update({("mutation", name): t.detach() for name, t in inputs.items()})
        ends = [t for t in outputs.values() if t.requires_grad]
        leaves = {name: t for name, t in inputs.items() if t.requires_grad}
        if ends and leaves and (not self.plan.has_schema or schema.has_backward(self.op)):
            layout = self.step.layout if self.step.argument == GRADIENT else "contiguous"
            seeds = [derive(derive(seed, "contiguous"), layout) for seed in seeds_for(ends)]
            run.seeds = [derive(seed, "contiguous") for seed in seeds] if dense else seeds
            watch = Watch([])
            on_this_thread = torch.autograd.set_multithreading_enabled(False)
            with on_this_thread, nullcontext() if dense else Observer(watch):
                grads = torch.autograd.grad(
                    ends, [*leaves.values()], run.seeds, materialize_grads=True
                )
            run.wrong_fakes = watch.wrong_fakes
            self.notes += watch.not_compared
            for name, grad in zip(leaves, grads, strict=True):
                run.values["gradient", f"the gradient of {name}"] = grad
        return run

    def result(self) -> Result:
        runs = []
        for dense in (True, False):
            try:
                runs.append(self._run(dense))
            except Exception as error:
                if _is_a_limit(error):
                    raise
                if not (dense and self.step.layout == GIVEN):  # it may take only that layout
                    return self._raised(error, dense)
        want, got = runs[0], runs[-1]
        of_gradient = self.step.argument == GRADIENT
        if of_gradient and not any(layout_for(s, self.step.layout) for s in got.seeds or ()):
            return Result(checked=False)
        faults = [
            None if of_gradient else self._against_fake(got),
            self._against_contiguous(want, got),
        ]
        if self.plan.has_schema:
            writes = schema.stray_writes(got.inputs, got.before, self.plan.written)
            breaches = [*writes, *schema.hidden_aliases(self.op, got.inputs, got.results)]
            faults[1:1] = [self.fault(*breach) for breach in breaches]
        found = [self._complete(fault, got.seeds) for fault in faults if fault]
        return Result(found + got.wrong_fakes, self.notes)

    def _complete(self, fault: Fault, seeds: list[Tensor] | None = None) -> Fault:
        if fault.kind == "fake":
            seeds = None
        elif self.launches and (suspect := self.launches.suspect()):
            fault.source = suspect[2]
        if seeds and fault.argument == GRADIENT:
            fault.eager = Layout.of(seeds[0])
        fault.repro = repro.of_call(self.op, *self.call, fault, seeds)
        return fault

    def _raised(self, error: Exception, dense: bool) -> Result:
        if breach := schema.breach_in(error):
            fault = self.fault(*breach)
        elif "CUDA error" in str(error) or (self.launches and isinstance(error, IndexError)):
            fault = self.fault("crash", str(error))
        elif not dense and self.plan.has_schema and torch.Tag.flexible_layout in self.op.tags:
            fault = self.fault("crash", f"it is tagged flexible_layout, but raises {brief(error)}")
        else:
            what = "fails in eager" if dense else "refuses this layout"
            return Result(notes=[f"{self.step}: the op {what}: {brief(error)}"], checked=False)
        return Result([self._complete(fault)])

    def _against_fake(self, got: _Run) -> Fault | None:
        if not self.plan.has_schema:
            return None
        try:
            fault = fakes.first_difference(self.op, *self.call, got.results)
        except Exception as error:
            if fakes.has_no_fake(error):
                self.notes.append("the fake, because the op has none")
                return None
            message = f"the fake raises, and the kernel does not: {brief(error)}"
            fault = fakes.fake_fault(self.op, message)
        if fault:
            fault.source = source.of_function(source.fake_of(self.op))
        return fault

    def _against_contiguous(self, want: _Run, got: _Run) -> Fault | None:
        @functools.cache
        def rerun(**how: Any) -> dict[tuple[str, str], Tensor]:
            try:
                return self._run(dense=True, **how).values
            except Exception:  # not every op has a float64 kernel
                return {}

        def exact(key: tuple[str, str]) -> Tensor | None:
            return rerun(widen=torch.float64).get(key)

        inputs = tensors(self.call)
        for key, expected in want.values.items():
            kind, name = key
            if key not in got.values:
                return self.fault(kind, f"against the contiguous run, {name} is missing")
            tol = closeness.tolerance([expected.dtype, *(t.dtype for t in inputs)])
            reference, scale = functools.partial(exact, key), closeness.scale_of(inputs)
            how = closeness.difference(got.values[key], expected, tol, reference, scale)
            if how and closeness.difference(rerun(seed=1).get(key, expected), expected, tol):
                self.notes.append(f"the values of {name}, which change from call to call")
            elif how:
                return self.fault(kind, f"against the contiguous run, {name} {how}")
        for name, value in want.plain.items():
            if (ours := got.plain.get(name)) != value:
                return self.fault("values", f"{name} is {ours!r}, in the contiguous run {value!r}")
        return None
