"""One call of the op on copies, with its backward."""

from __future__ import annotations

import time
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..compare.runs import Key, Run
from ..process import gpu, source, torch_errors
from ..report.reasons import Note
from ..report.report import Fault
from ..tensors import state, storage
from ..tensors.calls import Call
from ..tensors.copies import Copier, NoLeaf
from ..tensors.derived import derive
from ..tensors.trees import map_tensors, named_tensors
from ..tensors.variation import PLAIN, Variation
from ..triton.launches import Launches, recorded
from .eager_errors import failing_in_eager
from .first_run import FirstRun
from .function import seeds_for
from .observer import Observer
from .op_modes import Filled
from .op_plan import GRADIENT, Plan, Step


class BackwardFailed(Exception):
    pass


@dataclass
class OpRun:
    inputs: dict[str, Tensor]
    before: dict[str, Tensor]  # each input's memory
    results: Any = None
    seeds: list[Tensor] | None = None
    values: dict[Key, Tensor] = field(default_factory=dict)
    plain: dict[str, Any] = field(default_factory=dict)  # results that are no tensors
    wrong_fakes: list[Fault] = field(default_factory=list)  # of the ops that backward calls
    notes: list[Note] = field(default_factory=list)
    launches: Launches = field(default_factory=Launches)
    entries: dict[bool, str] = field(default_factory=dict)  # file:line, by whether of backward
    seconds: float = 0
    fake_raised: bool = False

    def wrote_to(self, name: str) -> bool:
        return not storage.same_bytes(storage.memory_of(self.inputs[name]), self.before[name])


@dataclass(frozen=True)
class OpCall:
    plan: Plan
    step: Step
    call: Call
    with_backward: bool
    fill: int | None = None  # as of a `Variation`, for every run

    def run(self, dense: bool, vary: Variation = PLAIN) -> OpRun:
        """Calls the op in the step's layout or, if `dense`, with the same values contiguous."""
        plan, copier, names = self.plan, Copier(vary), iter(self.plan.names)
        leaves: dict[str, Tensor] = {}

        def fresh(tensor: Tensor) -> Tensor:
            name = next(names)
            copy = copier((plan.in_sample(name, tensor) if dense else tensor).detach())
            if name in plan.written or not tensor.requires_grad:
                return copy
            leaves[name] = copy.requires_grad_()
            # With no schema to say so, it may still update this argument, which a leaf forbids.
            return copy if plan.has_schema or not torch.is_grad_enabled() else NoLeaf.apply(copy)

        call = map_tensors(fresh, self.call)
        inputs = plan.inputs(call)
        run = OpRun(inputs, {name: storage.memory_of(t).clone() for name, t in inputs.items()})
        own = [arg for arg in (*call[0], *call[1].values()) if isinstance(arg, torch.Generator)]
        start = time.monotonic()
        fill = self.fill if vary.fill is None else vary.fill
        with (
            state.generators_kept(own),
            state.seeded(vary.reseed),
            recorded() as run.launches,
            nullcontext() if fill is None else Filled(fill),
        ):
            with failing_in_eager() if vary != PLAIN else nullcontext(), source.entered() as entry:
                run.results = plan.op(*call[0], **call[1])
            gpu.synchronise()
            run.entries.update(zip([False], entry, strict=False))
            shown = Run.of({}, run.results, "result").detached()
            run.values, run.plain, run.notes = shown.values, shown.plain, shown.not_compared
            ends = [t for _, t in named_tensors(run.results) if t.requires_grad]
            if ends and leaves and self.with_backward:
                # Backward may use their memory.
                run.values = {key: Copier()(value) for key, value in run.values.items()}
                self._backward(run, ends, leaves, dense)
        run.values.update({("mutation", name): t.detach() for name, t in inputs.items()})
        run.values = dict(sorted(run.values.items(), key=lambda item: item[0][0] == "gradient"))
        run.seconds = time.monotonic() - start
        return run

    def _backward(
        self, run: OpRun, ends: list[Tensor], leaves: dict[str, Tensor], dense: bool
    ) -> None:
        layout = self.step.layout if self.step.argument == GRADIENT else "contiguous"
        seeds = [derive(derive(seed, "contiguous"), layout) for seed in seeds_for(ends)]
        run.seeds = [derive(seed, "contiguous") for seed in seeds] if dense else seeds
        watch = FirstRun([])
        on_this_thread = torch.autograd.set_multithreading_enabled(False)
        try:
            with (
                on_this_thread,
                nullcontext() if dense else Observer(watch),
                source.entered() as at,
            ):
                given = list(map(Copier(), run.seeds))
                grads = torch.autograd.grad(ends, [*leaves.values()], given, materialize_grads=True)
            gpu.synchronise()
        except Exception as error:
            if torch_errors.is_crash(error):
                raise
            raise BackwardFailed from error
        run.entries.update(zip([True], at, strict=False))
        run.wrong_fakes = watch.wrong_fakes
        run.notes += watch.not_compared
        for name, grad in zip(leaves, grads, strict=True):
            run.values["gradient", f"the gradient of {name}"] = grad
