"""Runs a function on copies of its arguments, and leaves all else as it was."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..compare.runner import Facts
from ..compare.runs import Run, gradient_key
from ..compare.thresholds import has_halves
from ..process import ranks
from ..process.dynamo_state import really_eager
from ..process.errors import discarding_errors
from ..process.torch_errors import brief
from ..report.reasons import Note, Reason
from ..tensors import state
from ..tensors.calls import Call, named_inputs
from ..tensors.copies import Copier, copied
from ..tensors.limits import release
from ..tensors.storage import memory_of, same_bytes, storage_id
from ..tensors.subclasses import is_distributed, is_wrapper, map_parts, named_parts, parts
from ..tensors.trees import map_tensors, tensors
from ..tensors.uninitialized import Uninitialized
from ..tensors.variation import PLAIN, Variation
from .collectives import standing_in
from .eager_errors import failing_in_eager
from .first_run import FirstRun, Trained
from .observer import Observer
from .rng import drawn_in
from .widened import Widened


def seeds_for(outputs: list[Tensor]) -> list[Tensor]:
    """Returns incoming gradients that are the same for every run, laid out like the outputs."""
    generator = torch.Generator().manual_seed(0)

    def drawn(like: Tensor) -> Tensor:
        if not (like.is_floating_point() or like.is_complex()):
            return like.clone()
        numbers = torch.randn(like.shape, generator=generator, device="cpu").bfloat16()
        return torch.empty_like(like).copy_(numbers)

    with _disable_current_modes():  # they are no part of the program
        seeds = [map_parts(drawn, tensor) for tensor in outputs]
    return [getattr(t, "__coerce_tangent_metadata__", lambda t=t: t)() for t in seeds]


@contextmanager
def initialised(fn: Callable[..., Any], call: Call) -> Iterator[None]:
    """Gives lazy modules their parameters in the block, and makes them lazy again after it."""
    held = state.Held.by(fn, *call[0])
    with held.kept():
        if lazy := list(filter(torch.nn.parameter.is_lazy, held.tensors)):
            args, kwargs = copied(call)
            watch = FirstRun(parts((args, kwargs)))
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
        copy = copied(call)
        self.watch = FirstRun(parts(copy), builtins_too)
        trained = (t for t in self._held.tensors if is_wrapper(t) and t.requires_grad and t.is_leaf)
        self.watch.parameters.update({id(t): Trained(t, t.grad) for t in trained})
        reached = (*tensors(call), *self._held.tensors)
        self._is_distributed = ranks.has_peers() and any(map(is_distributed, reached))
        if self._is_distributed:
            text = "the collectives, for which there were local stand-ins"
            self.watch.not_compared.append(Note(Reason.UNSUPPORTED, text))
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
            if self._is_distributed:  # the ranks' checks do not make the same runs
                stack.enter_context(standing_in())
            # CUDA's backward would run on a thread that has none of this one's settings.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            yield stack.enter_context(self._held.kept())

    def _outsiders(self, found: Any) -> dict[str, Tensor]:
        return {self._held.names.get(id(t), f"outside tensor {n}"): t for n, t in enumerate(found)}

    def _perturb_parameters(self, copier: Copier, places: state.Places) -> None:
        """Perturbs the parameters, since a model's inputs may be integers.

        `places` gives the parameters their memory back.
        """
        for parameter, _ in self.watch.parameters.values():
            if not (is_wrapper(parameter) or storage_id(parameter) in self.watch.written):
                places.note(parameter)
                parameter.data = copier(parameter).data

    def run(self, fn: Callable[..., Any], vary: Variation = PLAIN) -> Run:
        guard: Any = failing_in_eager if fn is self.fn and vary != PLAIN else nullcontext
        release(self.call)
        vary = vary._replace(widen=torch.float32) if vary.fused else vary
        copier = Copier(vary).expecting(self.call)
        call = map_tensors(copier, self.call)
        uninitialized = (
            nullcontext() if vary.fill is None else Observer(Uninitialized(vary.fill).call)
        )
        with self._fresh(vary.reseed) as places, uninitialized:
            has_floats = any(tensor.is_floating_point() for tensor in tensors(call))
            if vary.perturb and (has_halves(self.watch.dtypes) or not has_floats):
                self._perturb_parameters(copier, places)
            scope = Widened(copier) if vary.widen else None
            with guard(), scope or nullcontext():
                result = fn(*call[0], **call[1])
            inputs = dict(named_inputs(call))
            run = Run.of(inputs, result)
            parameters = self._outsiders(t for t, _ in self.watch.parameters.values())
            written = self._outsiders([*(t for t, *_ in self.watch.written.values()), *self._moved])
            if scope:
                parameters = {name: scope.stand_in(t) for name, t in parameters.items()}
                written = {name: scope.stand_in(t) for name, t in written.items()}
            ends = list(run.ends.values())
            leaves = {n: copier.leaves[id(t)] for n, t in inputs.items() if id(t) in copier.leaves}
            leaves.update(parameters)
            grads: Any = ()
            if ends and leaves and torch.is_grad_enabled():
                seeds = seeds_for(ends)
                with guard():
                    grads = torch.autograd.grad(
                        ends, [*leaves.values()], seeds, materialize_grads=True
                    )
            for name, tensor in run.outputs.items():
                if storage_id(tensor) in self.watch.written:
                    run.values["values", name] = Copier()(tensor)
            copies = (part for name, t in inputs.items() for part in named_parts(t, name))
            for (name, copy), original in zip(copies, parts(self.call), strict=True):
                if vary == PLAIN and same_bytes(memory_of(copy), memory_of(original)):
                    run.values["mutation", name] = original
            run.values.update({("mutation", n): t.detach().clone() for n, t in written.items()})
            for name, grad in zip(leaves, grads, strict=False):
                run.add(gradient_key(name), grad.to_dense())
        return run.detached()

    def eager(self, vary: Variation = PLAIN) -> Run:
        with really_eager():
            return self.run(self.fn, vary)


@dataclass(frozen=True)
class FunctionRunner:
    program: Program
    retry: Callable[[Variation], Run] | None = None  # runs the code under test

    @property
    def facts(self) -> Facts:
        watch = self.program.watch
        return Facts(
            parts(self.program.call),
            watch.dtypes,
            hidden=[torch.float16] if watch.uses_tf32 else [],
            can_fuse=True,
            can_retry=self.retry is not None,
            may_call_empty=watch.calls_empty,
        )

    def eager(self, vary: Variation) -> Run:
        return self.program.eager(vary)

    def tested(self, vary: Variation) -> Run:
        assert self.retry
        return self.retry(vary)

    @functools.cached_property
    def _draw_alike(self) -> bool:
        if not (self.retry and self.program.watch.is_random):
            return False
        ours, eagers = (
            drawn_in(functools.partial(run, PLAIN)) for run in (self.tested, self.eager)
        )
        return 0 < len(ours) == len(eagers) and all(
            a.stride() == b.stride() and torch.equal(a, b)
            for a, b in zip(ours, eagers, strict=True)
        )

    def draw_alike(self) -> bool:
        """Runs both sides once more, and compares what their random ops return."""
        return self._draw_alike
