"""One way of compiling: which patches, sizes, padding and compiler."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.compile_fx

from ..activation import registry, selection
from ..compare import fakes
from ..patches._infra.demo import PADDING
from ..process import gpu
from ..process.dynamo_state import dynamo_kept

SIZES = {"auto": None, "static": False, "dynamic": True, "unbacked": None}
CAPTURE = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}


@dataclass(frozen=True)
class Setting:
    patches: frozenset[str]
    sizes: str = "auto"
    padding: bool = False
    export: bool = False
    interpret: bool = False
    config: Mapping[str, Any] = field(default_factory=dict)
    fullgraph: bool = False
    backend: str = "inductor"
    deadline: float = math.inf  # of `time.monotonic`, after which nothing is compiled
    alone: bool = True  # no other thread is there to see patches, or dropout, being switched

    def __str__(self) -> str:
        patches = {frozenset(): "patches off", selection.DEFAULT: "patches on"}
        parts = [
            self.sizes != "auto" and f"{self.sizes} sizes",
            self.padding and "GPU padding",
            self.has_cuda_graphs and "CUDA graphs",
            self.export and "AOTInductor",
            patches.get(self.patches, "some patches on"),
        ]
        return ", ".join(part for part in parts if part)

    @property
    def has_cuda_graphs(self) -> bool:
        is_on = self.config.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs)
        return is_on and not self.export

    def plain(self) -> Setting:
        """Returns it without what cannot be written: the functions in its config, as passes."""
        return replace(self, config={k: v for k, v in self.config.items() if not callable(v)})

    def inductor_config(self) -> dict[str, Any]:
        return {**(PADDING if self.padding or self.interpret else {}), **self.config}

    @contextmanager
    def applied(self) -> Iterator[None]:
        dynamo = {
            **CAPTURE,
            "suppress_errors": False,
            "fail_on_recompile_limit_hit": True,
            "recompile_limit": 64,
            "automatic_dynamic_local_pgo": False,
        }
        with ExitStack() as stack:
            stack.enter_context(registry.only(self.patches))
            stack.enter_context(fakes.errors_unlogged())
            stack.enter_context(dynamo_kept())
            stack.enter_context(torch._dynamo.config.patch(dynamo))
            stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
            inductor = {"fx_graph_cache": False, **self.inductor_config()}
            stack.enter_context(torch._inductor.config.patch(inductor))
            if self.has_cuda_graphs:
                stack.enter_context(gpu.own_cuda_graphs())
            if self.interpret:
                from ..triton.interpreter import interpreting

                stack.enter_context(interpreting())
            yield
