"""A fuzzer's program: a few lines of source, and inputs that are described, not stored."""

from __future__ import annotations

import dataclasses
import inspect
import re
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from ..harness.compiled.scripts import comparison
from ..harness.compiled.setting import Setting
from ..harness.core import repro
from ..harness.core.calls import Call
from ..harness.core.layouts import derive
from ..patches._infra import probes
from . import control

BATCH = -1  # in a shape: the size that differs from call to call
_BATCHES = {"static": (4,), "dynamic": (5, 7), "unbacked": (5, 7)}
MASKED = 8  # the rows that an unbacked batch is picked from
NAMES = {"torch": torch, "F": F, "sense": probes.sense, "sense_": probes.sense_}
NAMES |= {"branch": control.branch, "loop": control.loop}
_SLICES = 7  # calls of a sliced case, each with its inputs further into their storage


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int, ...] = ()
    layout: str = "contiguous"

    def make(self, call: int, case: Case, device: str, dtype: torch.dtype) -> torch.Tensor:
        batch = _BATCHES[case.sizes][0 if case.sliced else call]
        if self.name == "keep":
            return (torch.arange(MASKED) * 3 % MASKED < batch).to(device)
        if self.name == "flag":
            return torch.tensor(call == 0, device=device)
        shape = [batch if n == BATCH else n for n in self.shape]
        values = torch.randn(
            shape, generator=torch.Generator().manual_seed(sum(map(ord, self.name)))
        )
        tensor = derive(values.to(device, dtype), self.layout)
        if not tensor.is_contiguous():  # as_strided may read the gaps
            tensor.new_empty(0).set_(tensor.untyped_storage()).nan_to_num_(0.5)
        if case.sliced:
            own = tensor.new_empty(0).set_(tensor.untyped_storage()).nan_to_num(0.5)
            memory = torch.cat([torch.arange(8 * call).to(own).sin(), own, own.new_ones(8)])
            offset = tensor.storage_offset() + 8 * call
            tensor = tensor.new_empty(0).set_(
                memory.untyped_storage(), offset, shape, tensor.stride()
            )
        return tensor.requires_grad_(case.grad)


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

    @property
    def call_count(self) -> int:
        return _SLICES if self.sliced else len(_BATCHES[self.sizes])

    def source(self) -> str:
        head = f"def fn({', '.join(each.name for each in self.inputs)}):"
        return "\n    ".join([head, *self.lines, f"return {', '.join(self.outputs)}"])

    def function(self) -> Callable[..., Any]:
        module = sys.modules["strideguard_case"] = types.ModuleType("strideguard_case")
        vars(module).update(NAMES)
        exec(self.source(), vars(module))
        return module.fn

    def calls(self, device: str, dtype: torch.dtype = torch.float32) -> list[Call]:
        calls = [
            tuple(each.make(n, self, device, dtype) for each in self.inputs)
            for n in range(self.call_count)
        ]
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
        return Setting(
            patches, padding=self.padding, config=config, fullgraph=True, backend=self.backend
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
        inputs = tuple(Input(i["name"], tuple(i["shape"]), i["layout"]) for i in data["inputs"])
        return cls(
            **{
                **data,
                "inputs": inputs,
                "lines": tuple(data["lines"]),
                "outputs": tuple(data["outputs"]),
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
                "import torch.nn.functional as F" * ("F." in self.source()),
                # As in the workers: ATen picks a convolution's kernel by it.
                "torch.set_num_threads(1)" * ("conv" in self.source()),
                ops * ("sense" in self.source()),
                flow * bool({"branch", "loop"} & set(self.operations())),
                self.source(),
                repro.calls_function(self.calls(device), values=False),
                comparison("fn", "calls", self.setting(patches)),
            )
