"""Runs a function on copies of its arguments, and sets one run against another."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...patches._strides.layouts import is_strided
from . import closeness, state
from .calls import Call, named_inputs
from .copies import Copier
from .limits import release
from .modes import Float64
from .observer import Observer, Watch
from .report import Fault, Layout
from .schema import memory_of
from .trees import map_tensors, named_tensors, tensors


@dataclass
class Run:
    """All that one call shows. The keys of `values` are (kind of fault, name)."""

    values: dict[tuple[str, str], Tensor] = field(default_factory=dict)
    shares_with: dict[str, str] = field(default_factory=dict)


def seeds_for(outputs: list[Tensor]) -> list[Tensor]:
    """Incoming gradients that are the same for every run, laid out like the outputs."""
    generator = torch.Generator().manual_seed(0)
    draws = (torch.randn(t.shape, generator=generator).bfloat16() for t in outputs)
    return [torch.empty_like(t).copy_(draw) for t, draw in zip(outputs, draws, strict=True)]


@contextmanager
def really_eager() -> Iterator[None]:
    """Parts that the user has compiled run eagerly too. Not "force_eager": cond needs Dynamo."""
    dynamo = torch._dynamo.eval_frame
    before = dynamo._stance
    dynamo._stance = dynamo.DynamoStance(backend="eager")
    try:
        with state.dynamo_kept():
            yield
    finally:
        dynamo._stance = before


class Program:
    """A function and one call of it. Each run starts from the same state, and leaves it so."""

    def __init__(self, fn: Callable[..., Any], call: Call, builtins_too: bool = False) -> None:
        self.fn, self.call = fn, call
        self._modules = state.modules_behind(fn)
        self._modules += [m for arg in call[0] for m in state.modules_behind(arg)]
        copy = map_tensors(Copier(), call)
        self.watch = Watch(tensors(copy), builtins_too)
        # If it fails in eager, the run that counts fails too, and says so.
        with suppress(Exception), self._fresh(0), really_eager(), Observer(self.watch):
            results = [t for t in tensors(fn(*copy[0], **copy[1])) if t.requires_grad]
            leaves = [t for t in tensors(copy) if t.requires_grad]
            leaves += [parameter for parameter, _ in self.watch.parameters.values()]
            if results and leaves:
                torch.autograd.grad(results, leaves, seeds_for(results), allow_unused=True)

    @contextmanager
    def _fresh(self, seed: int) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self.watch.restore)
            stack.enter_context(state.attributes_kept(self._modules))
            stack.enter_context(state.seeded(seed))
            yield

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        names: dict[int, str] = {}
        for module in self._modules:
            if not names.keys() >= {id(t) for t in (*module.parameters(), *module.buffers())}:
                for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                    names.setdefault(id(tensor), name)
        return names

    def _outsiders(self, found: Any) -> dict[str, Tensor]:
        return {self._names.get(id(t), f"outside tensor {n}"): t for n, (t, *_) in enumerate(found)}

    def run(self, fn: Callable[..., Any], seed: int = 0, widen: bool = False) -> Run:
        release(self.call)
        copier = Copier(widen)
        call = map_tensors(copier, self.call)
        with self._fresh(seed):
            with Float64(copier) if widen else nullcontext():
                result = fn(*call[0], **call[1])
            outputs = {n: t for n, t in named_tensors(result, "output") if is_strided(t)}
            inputs = dict(named_inputs(call))
            parameters = self._outsiders(self.watch.parameters.values())
            written = self._outsiders(self.watch.written.values())
            if widen:
                parameters = {name: copier(t) for name, t in parameters.items()}
                written = {n: copier(t) if t.is_floating_point() else t for n, t in written.items()}
            run = Run(shares_with=_sharing({**inputs, **outputs}))
            ends = [t for t in outputs.values() if t.requires_grad]
            leaves = {n: copier.leaves[id(t)] for n, t in inputs.items() if id(t) in copier.leaves}
            leaves.update(parameters)
            grads: Any = ()
            if ends and leaves and torch.is_grad_enabled():
                grads = torch.autograd.grad(
                    ends, list(leaves.values()), seeds_for(ends), materialize_grads=True
                )
            for name, tensor in outputs.items():
                outside = tensor.untyped_storage()._cdata in self.watch.written
                run.values["values", name] = (Copier()(tensor) if outside else tensor).detach()
            for (name, copy), original in zip(inputs.items(), tensors(self.call), strict=True):
                untouched = not widen and torch.equal(memory_of(copy), memory_of(original))
                run.values["mutation", name] = original if untouched else copy.detach()
            run.values.update({("mutation", n): t.detach().clone() for n, t in written.items()})
            for name, grad in zip(leaves, grads, strict=False):
                run.values["gradient", f"the gradient of {name}"] = grad.to_dense()
        return run

    def eager(self, seed: int = 0, widen: bool = False) -> Run:
        with really_eager():
            return self.run(self.fn, seed, widen)

    @functools.cached_property
    def _exact(self) -> Run:
        try:
            return self.eager(widen=True)
        except Exception:  # not every op has a float64 kernel
            return Run()

    def varies(self, want: Run) -> set[tuple[str, str]]:
        """What changes with the seed, or from run to run."""
        again = self.eager(seed=1).values
        tol = closeness.tolerance(self.watch.dtypes)
        return {
            k
            for k, v in want.values.items()
            if k not in again or closeness.difference(again[k], v, tol)
        }

    def differences(self, want: Run, got: Run, ignore: Any = ()) -> Iterator[Fault]:
        """How `got` departs from eager's run `want`. `ignore` holds kinds, and keys of values."""
        scale = closeness.scale_of(tensors(self.call))
        for key, expected in want.values.items():
            kind, name = key
            if kind in ignore or key in ignore:
                continue
            if key not in got.values:
                yield Fault(kind, f"{name} is missing")
                continue
            tol = closeness.tolerance([expected.dtype, *[torch.float16] * self.watch.uses_tf32])
            exact = functools.partial(lambda key: self._exact.values.get(key), key)
            how = closeness.difference(got.values[key], expected, tol, exact, scale)
            if how and not self._exact.values:  # no reference: allow for half precision inside
                tol = closeness.tolerance([expected.dtype, *self.watch.dtypes])
                how = closeness.difference(got.values[key], expected, tol)
            if how:
                yield Fault(kind, f"{name} {how}", argument=name)
        for (kind, name), expected in want.values.items():
            if kind != "values" or (kind, name) not in got.values:
                continue
            eager, compiled = Layout.of(expected), Layout.of(got.values[kind, name])
            if (
                "strides" not in ignore
                and eager.size == compiled.size
                and not eager.agrees_with(compiled)
            ):
                message = f"{name} has other strides than in eager"
                yield Fault("strides", message, argument=name, eager=eager, compiled=compiled)
            before, after = (run.shares_with.get(name, "nothing") for run in (want, got))
            if "aliasing" not in ignore and before != after:
                message = f"{name} shares memory with {after}, in eager with {before}"
                yield Fault("aliasing", message, argument=name)


def _sharing(named: dict[str, Tensor]) -> dict[str, str]:
    """For each tensor, the first one before it with the same storage."""
    first: dict[int, str] = {}
    owners = {
        n: first.setdefault(t.untyped_storage()._cdata, n) for n, t in named.items() if t.numel()
    }
    return {name: owner for name, owner in owners.items() if owner != name}


def compare_runs(
    program: Program, want: Run, got: Run, ignore: set[Any]
) -> tuple[list[Fault], list[str]]:
    """The differences that count, and the names of a few values that differ by chance."""
    differences = list(program.differences(want, got, ignore))
    varying = program.varies(want) if differences else set()
    sure = [fault for fault in differences if (fault.kind, fault.argument) not in varying]
    return sure, [str(fault.argument) for fault in differences if fault not in sure][:3]
