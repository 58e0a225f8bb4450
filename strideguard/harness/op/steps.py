"""The calls that `check_op` makes: one for each layout of each argument."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...patches._infra.operators import named_arguments, written_arguments
from ..core.calls import Call
from ..core.layouts import GIVEN, derive, layout_for
from ..core.report import Layout
from ..core.trees import map_tensors, named_tensors, tensors

EVERY, GRADIENT = "every argument", "the incoming gradient"


@dataclass(frozen=True)
class Step:
    layout: str
    argument: str = EVERY

    def __str__(self) -> str:
        return f"{self.argument} {'as given' if self.layout == GIVEN else self.layout}"


class Plan:
    """An op or a plain function, a sample call, and the steps. It can be pickled."""

    def __init__(self, op: Any, call: Call, layouts: list[str]) -> None:
        self.op, self.call = op, call
        self.has_schema = isinstance(op, torch._ops.OpOverload)
        if self.has_schema:
            named = named_arguments(op, *call)
        else:
            named = {**{f"args[{n}]": arg for n, arg in enumerate(call[0])}, **call[1]}
        pairs = [(key, name) for key in named for name, _ in named_tensors(named[key], key)]
        written = written_arguments(op) if self.has_schema else set()
        self.names = [name for _, name in pairs]
        self.written = {name for key, name in pairs if key in written}
        self.steps = list(self._steps(layouts))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "op": str(self.op) if self.has_schema else self.op}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        if self.has_schema:
            self.op = functools.reduce(getattr, fields["op"].split("."), torch.ops)

    def inputs(self, call: Call) -> dict[str, Tensor]:
        return dict(zip(self.names, tensors(call), strict=True))

    def _steps(self, layouts: list[str]) -> Iterator[Step]:
        yield Step("contiguous")
        inputs = self.inputs(self.call)
        plain = all(layout_for(t, "contiguous") == Layout.of(t) for t in inputs.values())
        if GIVEN in layouts and not plain:
            yield Step(GIVEN)
        others = [layout for layout in layouts if layout not in (GIVEN, "contiguous")]
        for layout in others:
            spared = self.written if layout == "broadcast" else ()
            names = [n for n, t in inputs.items() if layout_for(t, layout) and n not in spared]
            yield from (Step(layout, name) for name in names)
            if len(names) > 1 and layout in ("permuted", "channels_last"):
                yield Step(layout)
        if torch.is_grad_enabled() and any(t.requires_grad for t in inputs.values()):
            yield from (Step(layout, GRADIENT) for layout in others)

    def arguments(self, step: Step) -> Call:
        """The step's argument in its layout, and the others contiguous."""
        if step.layout == GIVEN:
            return self.call
        names = iter(self.names)

        def relay(tensor: Tensor) -> Tensor:
            chosen = step.argument in (EVERY, next(names)) and layout_for(tensor, step.layout)
            return derive(tensor, step.layout if chosen else "contiguous")

        return map_tensors(relay, self.call)
