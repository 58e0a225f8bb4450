"""Runs a function on copies of its arguments, and sets one run against another."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..compare import closeness, nondeterminism
from ..compare.judge import Judge
from ..compare.retrial import Rerun
from ..compare.runs import Run, gradient_key
from ..process.dynamo_state import really_eager
from ..process.errors import discarding_errors
from ..process.torch_errors import brief
from ..report.reasons import Note, Reason
from ..report.report import Fault
from ..tensors import state
from ..tensors.calls import Call, named_inputs
from ..tensors.copies import Copier, copied
from ..tensors.limits import release
from ..tensors.storage import memory_of, same_bytes, storage_id
from ..tensors.trees import map_tensors, tensors
from ..tensors.uninitialized import Uninitialized
from ..tensors.variation import PLAIN, Variation
from .observer import Observer, Watch
from .widened import Widened


def seeds_for(outputs: list[Tensor]) -> list[Tensor]:
    """Incoming gradients that are the same for every run, laid out like the outputs."""
    generator = torch.Generator().manual_seed(0)
    draws = (torch.randn(t.shape, generator=generator, device="cpu").bfloat16() for t in outputs)
    with _disable_current_modes():  # they are no part of the program
        return [torch.empty_like(t).copy_(draw) for t, draw in zip(outputs, draws, strict=True)]


@contextmanager
def initialised(fn: Callable[..., Any], call: Call) -> Iterator[None]:
    """Lazy modules have their parameters in the block, and are lazy again after it."""
    held = state.Held.by(fn, *call[0])
    with held.kept():
        if lazy := list(filter(torch.nn.parameter.is_lazy, held.tensors)):
            args, kwargs = copied(call)
            watch = Watch(tensors((args, kwargs)))
            # If it fails in eager, the run that counts fails too, and says so.
            with (
                discarding_errors("the first call of a lazy module"),
                state.seeded(0),
                really_eager(),
                Observer(watch),
            ):
                fn(*args, **kwargs)
            watch.places.forget(lazy)
            watch.restore()
        yield


class Program:
    """A function and one call of it. Each run starts from the same state, and leaves it so."""

    def __init__(self, fn: Callable[..., Any], call: Call, builtins_too: bool = False) -> None:
        self.fn, self.call = fn, call
        self._held = state.Held.by(fn, *call[0])
        self._moved: list[Tensor] = []  # from outside, and given other memory or sizes
        copy = map_tensors(Copier(), call)
        self.watch = Watch(tensors(copy), builtins_too)
        with self._fresh(0) as places, really_eager():
            try:
                with Observer(self.watch):
                    self._with_backward(copy)
            except Exception as error:  # mostly the run that counts fails too
                text = f"the ops after the one that raised {brief(error)}"
                self.watch.not_compared.append(Note(Reason.UNSUPPORTED, text))
            moved = (*places.moved(), *self.watch.places.moved())
            self._moved += {id(tensor): tensor for tensor in moved}.values()

    def _with_backward(self, call: Call) -> None:
        results = [t for t in tensors(self.fn(*call[0], **call[1])) if t.requires_grad]
        leaves = [t for t in tensors(call) if t.requires_grad]
        leaves += [parameter for parameter, _ in self.watch.parameters.values()]
        if results and leaves:
            torch.autograd.grad(results, leaves, seeds_for(results), allow_unused=True)

    @contextmanager
    def _fresh(self, seed: int) -> Iterator[state.Places]:
        with ExitStack() as stack:
            stack.callback(self.watch.restore)
            stack.enter_context(state.seeded(seed))
            # CUDA's backward would run on a thread that has none of this one's settings.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            yield stack.enter_context(self._held.kept())

    def _outsiders(self, found: Any) -> dict[str, Tensor]:
        return {self._held.names.get(id(t), f"outside tensor {n}"): t for n, t in enumerate(found)}

    def _perturb_parameters(self, copier: Copier, places: state.Places) -> None:
        """A model's inputs may be integers. `places` gives the parameters their memory back."""
        for parameter, _ in self.watch.parameters.values():
            if storage_id(parameter) not in self.watch.written:
                places.note(parameter)
                parameter.data = copier(parameter).data

    def run(self, fn: Callable[..., Any], seed: int = 0, vary: Variation = PLAIN) -> Run:
        release(self.call)
        vary = vary._replace(widen=torch.float32) if vary.fused else vary
        copier = Copier(vary)
        call = map_tensors(copier, self.call)
        uninitialized = (
            nullcontext() if vary.fill is None else Observer(Uninitialized(vary.fill).call)
        )
        with self._fresh(seed) as places, uninitialized:
            has_floats = any(tensor.is_floating_point() for tensor in tensors(call))
            if vary.perturb and (closeness.has_halves(self.watch.dtypes) or not has_floats):
                self._perturb_parameters(copier, places)
            scope = Widened(copier) if vary.widen else None
            with scope or nullcontext():
                result = fn(*call[0], **call[1])
            inputs = dict(named_inputs(call))
            run = Run.of(inputs, result)
            parameters = self._outsiders(t for t, _ in self.watch.parameters.values())
            written = self._outsiders([*(t for t, *_ in self.watch.written.values()), *self._moved])
            if scope:
                parameters = {name: scope.stand_in(t) for name, t in parameters.items()}
                written = {name: scope.stand_in(t) for name, t in written.items()}
            ends = [t for t in run.outputs.values() if t.requires_grad]
            leaves = {n: copier.leaves[id(t)] for n, t in inputs.items() if id(t) in copier.leaves}
            leaves.update(parameters)
            grads: Any = ()
            if ends and leaves and torch.is_grad_enabled():
                grads = torch.autograd.grad(
                    ends, list(leaves.values()), seeds_for(ends), materialize_grads=True
                )
            for name, tensor in run.outputs.items():
                if storage_id(tensor) in self.watch.written:
                    run.values["values", name] = Copier()(tensor)
            for (name, copy), original in zip(inputs.items(), tensors(self.call), strict=True):
                if vary == PLAIN and same_bytes(memory_of(copy), memory_of(original)):
                    run.values["mutation", name] = original
            run.values.update({("mutation", n): t.detach().clone() for n, t in written.items()})
            for name, grad in zip(leaves, grads, strict=False):
                run.values[gradient_key(name)] = grad.to_dense()
        return run.detached()

    def eager(self, seed: int = 0, vary: Variation = PLAIN) -> Run:
        with really_eager():
            return self.run(self.fn, seed, vary)

    def _judge(self, retry: Rerun | None = None) -> Judge:
        rerun, scale = functools.partial(self.eager, 0), closeness.scale_of(tensors(self.call))
        return Judge(rerun, self.watch.dtypes, self.watch.uses_tf32, scale, retry=retry)

    def differences(
        self, want: Run, got: Run, ignore: Any = (), retry: Rerun | None = None
    ) -> Iterator[Fault]:
        """`retry` makes another run of the code that gave `got`."""
        return self._judge(retry).differences(want, got, ignore)

    def sure(self, faults: list[Fault], want: Run, got: Run) -> list[Fault]:
        """Those in values that do not change by chance."""
        if not faults:
            return []
        again = self.eager(seed=1)
        return nondeterminism.sure(faults, want, got, again, self._judge(), self.watch.calls_empty)


def compare_runs(
    program: Program, want: Run, got: Run, ignore: set[Any], retry: Rerun | None = None
) -> tuple[list[Fault], list[str]]:
    """The differences that count, and the names of a few values that differ by chance."""
    differences = list(program.differences(want, got, ignore, retry))
    sure = program.sure(differences, want, got)
    return sure, [str(fault.argument) for fault in differences if fault not in sure][:3]
