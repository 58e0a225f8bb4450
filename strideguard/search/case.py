"""A fuzzer's program: a few lines of source, and inputs that are described, not stored."""

from __future__ import annotations

import dataclasses
import inspect
import re
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ..blame.scripts import comparison
from ..patches._infra import probes
from ..replay.setting import Setting
from ..report import repro
from ..tensors import storage
from ..tensors.calls import Call
from ..tensors.derived import derive
from . import control

BATCH = -1  # in a shape: the size that differs from call to call
_BATCHES = {"static": (4,), "dynamic": (5, 7), "unbacked": (5, 7)}
MASKED = 8  # the rows that an unbacked batch is picked from
NAMES = {"torch": torch, "F": F, "sense": probes.sense, "sense_": probes.sense_}
_FLOW = {name: getattr(control, name) for name in ("branch", "loop", "region", "caller")}
NAMES |= {"rotate_": probes.rotate_, **_FLOW}
_SHIFTS = (None, 1, 3)  # by call: how far into its host an input starts, if it lies there at all
_SLICES = 7  # calls of a sliced case, each with its inputs further into their storage


class Turn(NamedTuple):
    """How the inputs of one call are made."""

    batch: int
    flag: bool
    start: int | None = None  # how far into a larger storage each input lies
    shift: int | None = None  # where in its host's storage an input starts, if it lies there
    detached: bool = False  # whether those that share memory are no views of one base


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int, ...] = ()
    layout: str = "contiguous"
    within: str = ""  # the input whose memory it shares, from the second call on
    buffer: bool = False  # it never needs a gradient, and so can be updated

    def make(self, call: int, case: Case, device: str, dtype: torch.dtype) -> torch.Tensor:
        batch, flag, start, *_ = case.turn(call)
        if self.name == "keep":
            return (torch.arange(MASKED) * 3 % MASKED < batch).to(device)
        if self.name == "flag":
            return torch.tensor(flag, device=device)
        shape = [batch if n == BATCH else n for n in self.shape]
        values = torch.randn(
            shape, generator=torch.Generator().manual_seed(sum(map(ord, self.name)))
        )
        values = values if dtype.is_floating_point else values * 8
        relaid = case.may_relay and call > 0 and self.layout == "contiguous"
        tensor = derive(values.to(device, dtype), "permuted" if relaid else self.layout)
        if not tensor.is_contiguous():  # as_strided may read the gaps
            storage.whole(tensor).nan_to_num_(0.5)
        if start is not None:
            own = storage.whole(tensor).nan_to_num(0.5)
            memory = torch.cat([torch.arange(start).to(own).sin(), own, own.new_ones(8)])
            offset = int(tensor.storage_offset()) + start
            tensor = storage.placed_in(memory, offset, shape, tensor.stride())
        return tensor.requires_grad_(case.grad and not self.buffer)


@dataclass(frozen=True)
class Case:
    inputs: tuple[Input, ...] = ()
    lines: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    sizes: str = "static"
    padding: bool = False
    grad: bool = False
    backend: str = "inductor"
    sliced: bool = False
    caller: bool = False  # whether it writes to the results
    dtype: str = "float32"
    turns: tuple[Turn, ...] = ()  # without them, the calls follow from the rest

    def turn(self, call: int) -> Turn:
        if self.turns:
            return self.turns[call]
        batches, start = _BATCHES[self.sizes], 8 * call if self.sliced else None
        return Turn(batches[call % len(batches)], call == 0, start, _SHIFTS[call % len(_SHIFTS)])

    @property
    def call_count(self) -> int:
        if self.turns:
            return len(self.turns)
        if any(each.within for each in self.inputs):
            return len(_SHIFTS)
        return _SLICES if self.sliced else len(_BATCHES[self.sizes]) + self._relays

    @property
    def may_relay(self) -> bool:
        """Whether later calls hand a package other layouts. Its ops see the first."""
        return self.backend == "export" and {"sense", "sense_"}.isdisjoint(self.operations())

    @property
    def _relays(self) -> bool:
        """Whether a call is added for that, which a package could not refuse."""
        return self.may_relay and {"as_strided", "view"}.isdisjoint(self.operations())

    def source(self) -> str:
        head = f"def fn({', '.join(each.name for each in self.inputs)}):"
        results = ("caller({})" if self.caller else "{}").format(", ".join(self.outputs))
        return "\n    ".join([head, *self.lines, f"return {results}"])

    def function(self) -> Callable[..., Any]:
        module = sys.modules["strideguard_case"] = types.ModuleType("strideguard_case")
        vars(module).update(NAMES)
        exec(self.source(), vars(module))
        return module.fn

    def _arguments(self, call: int, device: str, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
        made = {each.name: each.make(call, self, device, dtype) for each in self.inputs}
        guests = [each for each in self.inputs if each.within in made]
        *_, shift, detached = self.turn(call)
        for name in {each.within for each in guests} if shift is not None else ():
            host, sharing = made[name], [each.name for each in guests if each.within == name]
            own = storage.whole(host).nan_to_num(0.5)
            others = (made[n].detach().flatten() for n in sharing)
            pool = torch.cat([own, *others, own[:1].expand(8)])
            for n, offset in {name: host.storage_offset(), **dict.fromkeys(sharing, shift)}.items():
                view = pool.as_strided(made[n].shape, made[n].stride(), offset)
                grad = made[n].requires_grad
                made[n] = view.detach().requires_grad_(grad) if detached or self.grad else view
        return tuple(made.values())

    def calls(self, device: str, dtype: torch.dtype | None = None) -> list[Call]:
        dtype = dtype or getattr(torch, self.dtype)
        calls = [self._arguments(n, device, dtype) for n in range(self.call_count)]
        for args in calls if self.sizes == "dynamic" else ():
            for each, tensor in zip(self.inputs, args, strict=True):
                if BATCH in each.shape:
                    torch._dynamo.maybe_mark_dynamic(tensor, each.shape.index(BATCH))
        return [(args, {}) for args in calls]

    def setting(self, patches: frozenset[str]) -> Setting:
        # At a low threshold, tensors as small as these are padded as large ones are.
        config = (
            {"padding_stride_threshold": 4, "padding_alignment_bytes": 32} if self.padding else {}
        )
        export = self.backend == "export"
        return Setting(
            patches,
            padding=self.padding,
            export=export,
            config=config,
            fullgraph=not self.caller,
            backend="inductor" if export else self.backend,
        )

    def operations(self) -> list[str]:
        """The names of what the lines call."""
        called = re.findall(r"(\w+)\(|(\[)|(@)", "\n".join(self.lines))
        names = {name or ("index" if index else "matmul") for name, index, _ in called}
        return sorted(names - {"size", "stride", "_check"})

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Case:
        inputs = tuple(Input(**{**i, "shape": tuple(i["shape"])}) for i in data["inputs"])
        return cls(
            **{
                **data,
                "inputs": inputs,
                "lines": tuple(data["lines"]),
                "outputs": tuple(data["outputs"]),
                "turns": tuple(Turn(*each) for each in data.get("turns", ())),
            }
        )

    def script(self, message: str, device: str, patches: frozenset[str]) -> str:
        """A standalone repro."""
        ops, flow = (
            inspect.getsource(each).partition('"""\n')[2].replace("import torch\n", "", 1)
            for each in (probes, control)
        )
        with torch.set_grad_enabled(self.grad):
            return repro.script(
                message,
                "import torch.nn.functional as F" if "F." in self.source() else "",
                # As in the workers: ATen picks a convolution's kernel by it.
                "torch.set_num_threads(1)" if "conv" in self.source() else "",
                ops * bool(re.search("sense|rotate_", self.source())),
                flow * (self.caller or bool(_FLOW.keys() & self.operations())),
                self.source(),
                repro.calls_function(self.calls(device), values=False),
                comparison("fn", "calls", self.setting(patches), breaks=self.caller),
            )
