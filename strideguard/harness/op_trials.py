"""The steps of `check_op`: one call of the op for each layout of each argument."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from . import closeness, fakes, repro, source, state
from .layouts import GIVEN, Copier, derive, is_out_of_memory, layout_for
from .program import Call, seeds_for
from .report import YOUR_KERNEL, Fault, Layout, Unchecked, brief
from .trees import map_tensors, named_tensors, tensors
from .watch import named_arguments, written_arguments

EVERY, GRADIENT = "every argument", "the incoming gradient"
_FIX = "read it by its strides, or call .contiguous() on it first, or raise an error for it"


@dataclass(frozen=True)
class Step:
    layout: str
    argument: str = EVERY

    def __str__(self) -> str:
        return f"{self.argument} {'as given' if self.layout == GIVEN else self.layout}"


@dataclass
class Result:
    faults: list[Fault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    checked: bool = True


@dataclass
class _Run:
    call: Call
    results: Any
    before: list[Tensor]  # each argument's whole storage
    seeds: list[Tensor] | None
    values: dict[tuple[str, str], Tensor]


def _whole(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class OpTrials:
    """A job for `isolated`."""

    def __init__(self, op: Any, call: Call, layouts: list[str], interpret: bool) -> None:
        self.op, self.call, self.interpret = op, call, interpret
        self.has_schema = isinstance(op, torch._ops.OpOverload)
        if self.has_schema:
            named = named_arguments(op, *call)
        else:
            named = {**{f"args[{n}]": arg for n, arg in enumerate(call[0])}, **call[1]}
        pairs = [(key, *pair) for key, value in named.items() for pair in named_tensors(value, key)]
        self.names = [name for _, name, _ in pairs]
        written = written_arguments(op) if self.has_schema else set(named)
        self.written = {name for key, name, _ in pairs if key in written}
        self.steps = list(self._plan(layouts))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "op": str(self.op) if self.has_schema else self.op}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        if self.has_schema:
            self.op = functools.reduce(getattr, fields["op"].split("."), torch.ops)

    def _plan(self, layouts: list[str]) -> Iterator[Step]:
        yield Step("contiguous")
        arguments = dict(zip(self.names, tensors(self.call), strict=True))
        if GIVEN in layouts and any(
            layout_for(t, "contiguous") != Layout.of(t) for t in arguments.values()
        ):
            yield Step(GIVEN)
        for layout in layouts:
            if layout in (GIVEN, "contiguous"):
                continue
            names = [
                name
                for name, tensor in arguments.items()
                if layout_for(tensor, layout)
                and not (layout == "broadcast" and self.has_schema and name in self.written)
            ]
            yield from (Step(layout, name) for name in names)
            if len(names) > 1 and layout in ("permuted", "channels_last"):
                yield Step(layout)
        if torch.is_grad_enabled() and any(t.requires_grad for t in arguments.values()):
            yield from (
                Step(name, GRADIENT) for name in layouts if name not in (GIVEN, "contiguous")
            )

    def __len__(self) -> int:
        return len(self.steps)

    def arguments(self, step: Step) -> Call:
        if step.layout == GIVEN:
            return self.call
        names = iter(self.names)

        def relay(tensor: Tensor) -> Tensor:
            chosen = step.argument in (EVERY, next(names)) and layout_for(tensor, step.layout)
            return derive(tensor, step.layout if chosen else "contiguous")

        return map_tensors(relay, self.call)

    def _run(
        self, call: Call, seed_layout: str, dense: bool, seed: int = 0, widen: bool = False
    ) -> _Run:
        copier = Copier(widen)
        if dense:
            call = map_tensors(lambda t: derive(t, "contiguous"), call)
        call = map_tensors(lambda t: copier(t.detach().requires_grad_(t.requires_grad)), call)
        inputs = dict(zip(self.names, tensors(call), strict=True))
        before = [_whole(t).clone() for t in inputs.values()]
        with state.seeded(seed):
            results = self.op(*call[0], **call[1])
        outputs = dict(named_tensors(results, "result"))
        values = {("values", name): t.detach() for name, t in outputs.items()}
        values.update({("mutation", name): t.detach() for name, t in inputs.items()})
        ends = [t for t in outputs.values() if t.requires_grad]
        leaves = {name: t for name, t in inputs.items() if t.requires_grad}
        seeds = None
        if ends and leaves and self._has_backward:
            seeds = [derive(derive(s, "contiguous"), seed_layout) for s in seeds_for(ends)]
            seeds = [derive(s, "contiguous") for s in seeds] if dense else seeds
            grads = torch.autograd.grad(ends, list(leaves.values()), seeds, materialize_grads=True)
            values.update(
                {
                    ("gradient", f"the gradient of {n}"): g
                    for n, g in zip(leaves, grads, strict=True)
                }
            )
        return _Run(call, results, before, seeds, values)

    @functools.cached_property
    def _has_backward(self) -> bool:
        definition = self.has_schema and torch._library.custom_ops.OPDEFS.get(self.op.name())
        if definition:
            return definition._backward_fn is not None
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
        keys = ("Autograd", "AutogradCPU", "AutogradCUDA", "CompositeImplicitAutograd")
        return not self.has_schema or any(has_kernel(self.op.name(), key) for key in keys)

    def __call__(self, index: int) -> Result:
        step = self.steps[index]
        scope: Any = nullcontext()
        if self.interpret:
            from .interpreter import interpreting

            scope = interpreting()
        try:
            with scope as launches:
                return self._compare(step, launches)
        except Exception as error:
            if not (is_out_of_memory(error) or isinstance(error, Unchecked)):
                raise
            return Result(notes=[f"{step}: {brief(error)}"], checked=False)

    def _compare(self, step: Step, launches: Any) -> Result:
        call = self.arguments(step)
        seed_layout = step.layout if step.argument == GRADIENT else "contiguous"
        runs = []
        for dense in (True, False):
            try:
                runs.append(self._run(call, seed_layout, dense))
            except Exception as error:
                if is_out_of_memory(error) or isinstance(error, Unchecked):
                    raise
                if dense and step.layout == GIVEN:  # it takes only the layout that it was given
                    continue
                if not dense and self.has_schema and torch.Tag.flexible_layout in self.op.tags:
                    message = f"it is tagged flexible_layout, but refuses this one: {brief(error)}"
                    return Result([self.fault(step, "crash", message)])
                if launches and isinstance(error, IndexError) and (suspect := launches.suspect()):
                    fault = self.fault(step, "crash", str(error))
                    fault.source = suspect[2]
                    return Result([fault])
                what = "fails in eager" if dense else "refuses this layout"
                return Result(notes=[f"{step}: the op {what}: {brief(error)}"], checked=False)
        want, got = runs[0], runs[-1]
        if step.argument == GRADIENT and not any(
            layout_for(s, step.layout) for s in got.seeds or ()
        ):
            return Result(checked=False)
        result = Result()
        if step.argument != GRADIENT:
            self._against_fake(call, got, result)
        if self.has_schema:
            result.faults += self._against_schema(step, got)
        result.faults += self._against_contiguous(step, seed_layout, call, want, got, result.notes)
        for fault in result.faults:
            fault.repro = repro.of_call(
                self.op, *call, fault, got.seeds if fault.kind != "fake" else None
            )
            if fault.kind != "fake" and launches and (suspect := launches.suspect()):
                fault.source = suspect[2]
        return result

    def _against_fake(self, call: Call, got: _Run, result: Result) -> None:
        if not self.has_schema:
            return
        try:
            fault = fakes.first_difference(self.op, *call, got.results)
        except Exception as error:
            if fakes.has_no_fake(error):
                result.notes.append("the fake, because the op has none")
                return
            fault = fakes.fake_fault(
                self.op, f"the fake raises, and the kernel does not: {brief(error)}"
            )
        if fault:
            fault.source = source.of_function(source.fake_of(self.op))
            result.faults.append(fault)

    def _against_schema(self, step: Step, got: _Run) -> Iterator[Fault]:
        inputs = list(zip(self.names, tensors(got.call), got.before, strict=True))
        writable = {t.untyped_storage()._cdata for name, t, _ in inputs if name in self.written}
        for name, tensor, before in inputs:
            changed = _whole(tensor) != before if len(before) == len(_whole(tensor)) else None
            if changed is None or not changed.any():
                continue
            if tensor.untyped_storage()._cdata not in writable:
                fix = "list it in mutates_args, or write to a copy"
                yield self.fault(
                    step,
                    "mutation",
                    f"it writes to {name}, and its schema does not say so",
                    name,
                    fix,
                )
            elif step.layout != GIVEN:
                changed = changed.view(-1, tensor.itemsize).any(1)
                changed.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).fill_(
                    False
                )
                if changed.any():
                    yield self.fault(
                        step, "mutation", f"it writes between the elements of {name}", name
                    )
        if any(result.alias_info for result in self.op._schema.returns):
            return
        owners = {t.untyped_storage()._cdata: name for name, t, _ in inputs if t.numel()}
        for name, tensor in named_tensors(got.results, "result"):
            if (
                tensor.numel()
                and (owner := owners.setdefault(tensor.untyped_storage()._cdata, name)) != name
            ):
                message = f"{name} shares memory with {owner}, and its schema does not say so"
                yield self.fault(step, "aliasing", message, owner, "return a clone")

    def _against_contiguous(
        self, step: Step, seed_layout: str, call: Call, want: _Run, got: _Run, notes: list[str]
    ) -> Iterator[Fault]:
        @functools.cache
        def rerun(**how: Any) -> dict[tuple[str, str], Tensor]:
            try:
                return self._run(call, seed_layout, dense=True, **how).values
            except Exception:  # not every op has a float64 kernel
                return {}

        def differences(key: tuple[str, str], expected: Tensor) -> str | None:
            tol = closeness.tolerance([expected.dtype, *(t.dtype for t in tensors(call))])
            how = closeness.difference(
                got.values[key], expected, tol, lambda: rerun(widen=True).get(key)
            )
            if how and closeness.difference(rerun(seed=1).get(key, expected), expected, tol):
                notes.append(f"the values of {key[1]}, which change from call to call")
                return None
            return how

        found = (
            (key, differences(key, expected))
            for key, expected in want.values.items()
            if key in got.values
        )
        for (kind, name), how in itertools.islice(((k, how) for k, how in found if how), 1):
            yield self.fault(
                step, kind, f"against the contiguous run, {name} {how}", seeds=got.seeds
            )

    def fault(
        self,
        step: Step,
        kind: str,
        message: str,
        argument: str | None = None,
        fix: str = _FIX,
        seeds: Any = None,
    ) -> Fault:
        """A fault of the kernel's, met in this step."""
        argument = argument or step.argument
        inputs = dict(zip(self.names, tensors(self.arguments(step)), strict=True))
        tensor = seeds[0] if seeds and argument == GRADIENT else inputs.get(argument)
        code = self.op
        if self.has_schema:
            in_backward = kind == "gradient" or argument == GRADIENT
            code = (source.backward_of if in_backward else source.kernel_of)(self.op)
        return Fault(
            kind,
            message,
            str(self.op) if self.has_schema else getattr(self.op, "__qualname__", None),
            argument,
            source.of_function(code),
            eager=None if tensor is None else Layout.of(tensor),
            owner=YOUR_KERNEL,
            fix=fix,
        )
