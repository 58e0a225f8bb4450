"""The calls that `check_op` makes: one for each layout of each argument."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..base.operators import is_custom, named_arguments, written_arguments
from ..process import source
from ..process.payload import Needs
from ..tensors.calls import Call
from ..tensors.derived import GIVEN, REPEATING, derive, layout_for
from ..tensors.layout import Layout
from ..tensors.trees import map_tensors, named_tensors, tensors

EVERY, GRADIENT = "every argument", "the incoming gradient"
CONTIGUOUS = (
    "contiguous",
    "offset",
)  # a kernel that is promised dense rows may still meet an offset


@dataclass(frozen=True)
class Step:
    layout: str
    argument: str = EVERY
    is_shielded: bool = False  # the ops that it calls get contiguous copies

    together: tuple[Step, ...] = ()  # others that it makes in one call, in place of its own

    @classmethod
    def joined(cls, steps: Sequence[Step]) -> Step:
        return cls(steps[0].layout, together=tuple(steps)) if steps[1:] else steps[0]

    def __str__(self) -> str:
        if self.together:
            return " with ".join(map(str, self.together))
        return f"{self.argument} {'as given' if self.layout == GIVEN else self.layout}"


def function_of(op: Any) -> Any:
    """Returns the autograd.Function whose `apply` this is, if any."""
    owner = getattr(op, "__self__", None)
    return owner if isinstance(owner, torch.autograd.function.FunctionMeta) else None


def name_of(op: Any) -> str:
    if isinstance(op, torch._ops.OpOverload):
        return str(op)
    return (
        getattr(function_of(op), "__name__", None) or getattr(op, "__qualname__", None) or str(op)
    )


def arguments_of(op: Any, call: Call) -> dict[str, Any]:
    """Returns the arguments, by the names of the schema, or of an autograd.Function's forward."""
    if isinstance(op, torch._ops.OpOverload):
        return named_arguments(op, *call)
    names: list[str] = []
    if function := function_of(op):
        parameters = inspect.signature(function.forward).parameters.values()
        takes_ctx = not torch.autograd.function._is_setup_context_defined(function.setup_context)
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][takes_ctx:]
    names += [f"args[{n}]" for n in range(len(names), len(call[0]))]
    return {**dict(zip(names, call[0], strict=False)), **call[1]}


class Plan:
    """An op or a plain function, a sample call, and the steps. It can be pickled."""

    sample = "the contiguous run"  # which the others are compared with

    def __init__(
        self, op: Any, call: Call, layouts: list[str], contiguous: Collection[str] = ()
    ) -> None:
        self.op, self.call, self.name = op, call, name_of(op)
        self.has_schema = isinstance(op, torch._ops.OpOverload)
        named = arguments_of(op, call)
        pairs = [(key, name) for key in named for name, _ in named_tensors(named[key], key)]
        written = written_arguments(op) if self.has_schema else set()
        self.names = [name for _, name in pairs]
        self.written = {name for key, name in pairs if key in written}
        self.contiguous = {*contiguous, *(name for key, name in pairs if key in contiguous)}
        self.last_steps: list[Step] = []  # which come after any that have to be made again
        self.steps = list(self._steps(layouts))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "op": str(self.op) if self.has_schema else self.op}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        if self.has_schema:
            self.op = functools.reduce(getattr, fields["op"].split("."), torch.ops)

    @property
    def is_on_gpu(self) -> bool:
        return any(tensor.device.type == "cuda" for tensor in tensors(self.call))

    def needs(self) -> Needs:
        """Returns what it takes for another interpreter to make the calls."""
        if self.has_schema:
            finders = (source.kernel_of, source.fake_of, source.backward_of)
            modules = source.modules_of(self.op) if is_custom(self.op) else []
            return Needs(modules, [find(self.op) for find in finders])
        function = function_of(self.op)
        module = inspect.getmodule(function or inspect.unwrap(self.op))
        in_script = [module] if module and module.__name__ == "__main__" else []
        return Needs(in_script, [function.forward, function.backward] if function else [self.op])

    def inputs(self, call: Call) -> dict[str, Tensor]:
        return dict(zip(self.names, tensors(call), strict=True))

    def _steps(self, layouts: list[str]) -> Iterator[Step]:
        yield Step("contiguous")
        inputs = self.inputs(self.call)
        plain = all(layout_for(t, "contiguous") == Layout.of(t) for t in inputs.values())
        if GIVEN in layouts and not plain:
            yield Step(GIVEN)
        is_trained = torch.is_grad_enabled() and any(t.requires_grad for t in inputs.values())
        for layout in (name for name in layouts if name not in (GIVEN, "contiguous")):
            spared = {*(self.written if layout in REPEATING else ())}
            spared.update(() if layout in CONTIGUOUS else self.contiguous)
            names = [n for n, t in inputs.items() if layout_for(t, layout) and n not in spared]
            yield from (Step(layout, name) for name in names)
            if len(names) > 1 and layout in ("permuted", "channels_last", "heads"):
                yield Step(layout)
            if is_trained and GRADIENT not in spared:
                yield Step(layout, GRADIENT)

    def arguments(self, step: Step) -> Call:
        """Returns the step's argument in its layout, and the others contiguous."""
        names = iter(self.names)

        def relay(tensor: Tensor) -> Tensor:
            name = next(names)
            is_free = name not in self.contiguous or step.layout in CONTIGUOUS
            if step.layout == GIVEN and is_free:
                return tensor
            chosen = is_free and step.argument in (EVERY, name) and layout_for(tensor, step.layout)
            return derive(tensor, step.layout if chosen else "contiguous")

        return map_tensors(relay, self.call)

    def in_sample(self, name: str, tensor: Tensor) -> Tensor:
        """Returns an argument's values in the layout that they have in the run to compare with."""
        return derive(tensor, "contiguous")

    def may_spare(self, name: str) -> bool:
        """Whether the op is right not to write to an argument that it has overwritten there."""
        return not self.has_schema

    def source(self, in_backward: bool, entries: dict[bool, str]) -> str | None:
        """Returns the line of the kernel, or its backward.

        `entries` are the functions that a call has entered.
        """
        if function := function_of(self.op):
            return source.of_function(function.backward if in_backward else function.forward)
        if not self.has_schema:
            return source.of_function(self.op)
        declared = (source.backward_of if in_backward else source.kernel_of)(self.op)
        found = entries.get(in_backward) or source.of_function(declared)
        return found or source.registration_of(self.op)
