"""A random program in the making. Each line is run in eager before it is kept."""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..tensors.derived import layout_for
from .case import BATCH, MASKED, NAMES, Case, Input
from .control import branch

_LAYOUTS = ["contiguous"] * 4 + ["permuted", "permuted", "channels_last", "channels_last"]
_LAYOUTS += ["stepped", "padded", "offset"]
_MOST_ELEMENTS = 5000


@dataclass
class Variable:
    name: str
    values: list[torch.Tensor]  # one for each call

    def __str__(self) -> str:
        return self.name

    @property
    def rank(self) -> int:
        return self.values[0].dim()

    def is_fixed(self, dim: int) -> bool:
        return len({value.size(dim) for value in self.values}) == 1

    @property
    def shape(self) -> tuple[int, ...]:
        """With 0, which no input may have, for a size that changes from call to call."""
        return tuple(n * self.is_fixed(dim) for dim, n in enumerate(self.values[0].shape))

    @property
    def sizes(self) -> list[str]:
        return [str(n or f"{self}.size({dim})") for dim, n in enumerate(self.shape)]


Move = Callable[["Builder", Variable], str]


class Builder(random.Random):
    _lines = 3, 8  # the least and the most
    _last = 0.7  # how often a line takes up the last variable

    def __init__(
        self, seed: int, moves: Mapping[Move, int], updating: Mapping[Move, int] | None
    ) -> None:
        """Without `updating`, it builds the programs of the first edition."""
        super().__init__(seed)
        self.moves, self.updates, self._is_first = moves, False, updating is None
        sizes = self.choice(["static", "static", "dynamic", "unbacked"])
        self.case = Case(sizes=sizes, padding=self.random() < 0.35, grad=self.random() < 0.3)
        if updating is not None:
            self.updates = self.random() < 0.45
            self.moves = updating if self.updates else moves
            self._choose_the_rest()
        self.names: list[str] = []
        self.scopes: list[dict[str, Any]] = []

    def _choose_the_rest(self) -> None:
        case, draw = self.case, self.random
        sizes = "static" if self.updates and draw() < 0.5 else case.sizes
        grad = case.grad and not (self.updates and draw() < 0.5)
        backend = self.choice(["inductor"] * 15 + ["aot_eager"] * 4 + ["eager"])
        plain = sizes == "static" and not grad
        backend = "export" if plain and draw() < 0.05 else backend
        sliced = sizes == "static" and backend != "export" and draw() < 0.2
        writes = sizes != "unbacked" and backend != "export" and not (grad or sliced)
        others = ["float64", "bfloat16", "float64" if grad else "int64"]
        self.case = Case(
            sizes=sizes,
            padding=case.padding,
            grad=grad,
            backend=backend,
            sliced=sliced,
            caller=writes and draw() < 0.25,
            dtype=self.choice(others[: 3 if self.updates else 1]) if draw() < 0.2 else "float32",
        )

    @property
    def knows_offsets(self) -> bool:
        """Whether each input starts its storage. No graph is compiled for the caller's offsets."""
        inset = any(each.within or each.layout == "offset" for each in self.case.inputs)
        return not (self._is_first or self.case.sliced or inset)

    @property
    def _may_overlap(self) -> bool:
        """Tensors that need a gradient cannot be updated, and export refuses an overlap."""
        return not (self.case.grad or self.case.sliced or self.case.backend == "export")

    def variable(self, name: str) -> Variable:
        return Variable(name, [scope[name] for scope in self.scopes])

    def _with(self, **more: tuple[Any, ...]) -> None:
        grown = {key: getattr(self.case, key) + items for key, items in more.items()}
        self.case = dataclasses.replace(self.case, **grown)

    def new_input(self, shape: tuple[int, ...], within: bool = False) -> str:
        if 0 in shape:
            raise ValueError("an input cannot follow a size that changes")
        layout, case = self.choice(_LAYOUTS), self.case
        if within and self._may_overlap:
            hosts = [each for each in case.inputs if each.shape and not each.within]
            self._with(
                inputs=(Input(f"x{len(case.inputs)}", shape, within=self.choice(hosts).name),)
            )
            return self.case.inputs[-1].name
        applies = layout_for(torch.empty([abs(n) + (n < 0) for n in shape]), layout)
        self._with(
            inputs=(Input(f"x{len(self.case.inputs)}", shape, layout if applies else "contiguous"),)
        )
        return self.case.inputs[-1].name

    def flag(self) -> str:
        if Input("flag") not in self.case.inputs:
            self._with(inputs=(Input("flag"),))
        return "flag"

    def like(self, x: Variable) -> Variable:
        shapes = [value.shape for value in x.values]
        return self.choice(
            [v for v in map(self.variable, self.names) if [t.shape for t in v.values] == shapes]
        )

    def fixed_dim(self, x: Variable) -> int:
        return self.choice([dim for dim in range(x.rank) if x.is_fixed(dim)])

    def _run(self) -> None:
        """From the start each time: a line that failed may have changed a tensor."""
        scopes = []
        for args, _ in self.case.calls("cpu"):
            scopes.append(
                {**NAMES, **{i.name: t for i, t in zip(self.case.inputs, args, strict=True)}}
            )
            # The branch that is not taken has to be valid too.
            scopes[-1]["branch"] = lambda flag, *rest: [branch(f, *rest) for f in (~flag, flag)][1]
            # Compiling torch.cond, as eager does, would take longer than all the rest.
            lines = "\n".join(self.case.lines).replace(
                "torch.cond(", "(lambda p, a, b, t: (a if p else b)(*t))("
            )
            exec(lines, scopes[-1])
            last = scopes[-1].get(f"v{len(self.case.lines) - 1}")
            least = 0 if self.case.turns and len(scopes) > 1 else 2
            if (
                len(self.case.lines) > 1
                and last is not None
                and not (1 <= last.dim() <= 5 and least <= last.numel() <= _MOST_ELEMENTS)
            ):
                raise ValueError("too small or too large")
            if self.case.grad:  # an update may have spoilt what backward needs
                self._backward([t.sum() for n, t in scopes[-1].items() if n[0] == "v"])
        self.scopes = scopes

    def _backward(self, sums: list[torch.Tensor]) -> None:
        torch.autograd.backward(sums)

    def _picking(self, x: str, dim: int) -> str:
        return f"v0 = {x}[{':, ' * dim}keep]; torch._check(v0.size({dim}) >= 4)"

    def _start(self) -> None:
        shape = [
            self.choice([2, 3, 4, 4, 5, 6, 6, 1]) for _ in range(self.choice([2, 3, 3, 4, 4, 4, 5]))
        ]
        shape = shape if len(shape) < 5 else [min(n, 4) for n in shape]
        dim = self.choice([0, 0, 0, len(shape) - 1])
        shape[dim] = MASKED if self.case.sizes == "unbacked" else BATCH
        x = self.new_input(tuple(shape))
        if self.case.sizes == "unbacked":
            self._with(inputs=(Input("keep"),))
            self._with(lines=(self._picking(x, dim),))
        else:
            first = self.choice(["", "", "", ".sin()"] if self.updates else ["", ".sin()"])
            self._with(lines=(f"v0 = {x}{first}",))
        self.names.append("v0")
        self._run()

    def _try_a_line(self) -> None:
        before, name = self.case, f"v{len(self.case.lines)}"
        x = self.variable(self.names[-1] if self.random() < self._last else self.choice(self.names))
        move = self.choices(list(self.moves), list(self.moves.values()))[0]
        try:
            text = move(self, x)
            self._with(lines=(text[3:] if text.startswith("do ") else f"{name} = {text}",))
            self._run()
        except (RuntimeError, ValueError, IndexError, AttributeError, TypeError, ZeroDivisionError):
            self.case = before
        else:
            if name in self.scopes[0]:
                self.names.append(name)

    def build(self) -> Case:
        self._start()
        length = self.randint(*self._lines)
        while len(self.case.lines) < length:
            self._try_a_line()
        unused = [n for n in self.names if "\n".join(self.case.lines).count(n) == 1]
        outputs = {*unused, self.names[-1], *self.sample(self.names, self.random() < 0.4)}
        return dataclasses.replace(self.case, outputs=tuple(sorted(outputs)))
