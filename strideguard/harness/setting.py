"""One way of compiling: which patches, sizes, padding and compiler."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch._inductor.compile_fx

from .. import registry, selection
from ..patches.shared.compat import call_with_known
from ..patches.shared.demo import PADDING
from . import fakes, state
from .program import Call
from .report import Unchecked
from .trees import map_tensors, named_tensors, tensors

SIZES = {"auto": None, "static": False, "dynamic": True, "unbacked": None}
CAPTURE = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
Backend = Callable[[torch.fx.GraphModule, Any], Callable[..., Any]]


@dataclass(frozen=True)
class Setting:
    patches: frozenset[str]
    sizes: str = "auto"
    padding: bool = False
    export: bool = False
    interpret: bool = False
    config: Mapping[str, Any] = field(default_factory=dict)
    fullgraph: bool = False

    def __str__(self) -> str:
        patches = {frozenset(): "patches off", selection.DEFAULT: "patches on"}
        parts = [
            self.sizes != "auto" and f"{self.sizes} sizes",
            self.padding and "GPU padding",
            self.export and "AOTInductor",
            patches.get(self.patches, "some patches on"),
        ]
        return ", ".join(part for part in parts if part)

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
            stack.enter_context(state.dynamo_kept())
            stack.enter_context(torch._dynamo.config.patch(dynamo))
            stack.enter_context(torch._functorch.config.patch(enable_autograd_cache=False))
            inductor = {"fx_graph_cache": False, **self.inductor_config()}
            stack.enter_context(torch._inductor.config.patch(inductor))
            if self.interpret:
                from .interpreter import interpreting

                stack.enter_context(interpreting())
            yield


class Compiled:
    """A function under torch.compile, that knows whether it has run any compiled graph."""

    def __init__(
        self, fn: Callable[..., Any], setting: Setting, backend: Backend | None = None
    ) -> None:
        self.setting, self.graphs, self._ran = setting, 0, False
        self._backend = backend or torch._inductor.compile_fx.compile_fx

        def entry(*args: Any, **kwargs: Any) -> Any:
            return fn(*args, **kwargs)

        # Dynamo keeps its cache on the code object: with one of our own, the user's is untouched.
        entry.__code__ = entry.__code__.replace()
        self._entry = call_with_known(
            torch.compile,
            entry,
            backend=lambda gm, inputs: self._compile(gm, inputs),
            dynamic=SIZES[setting.sizes],
            fullgraph=setting.fullgraph,
            isolate_recompiles=True,
        )

    def _compile(self, gm: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
        compiled = self._backend(gm, inputs)
        self.graphs += 1

        def run(*args: Any) -> Any:
            self._ran = True
            return compiled(*args)

        return run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.setting.sizes == "unbacked":
            batched = [t for t in tensors((args, kwargs)) if t.dim()]
            for tensor in batched:
                if len(tensor) == len(batched[0]):
                    torch._dynamo.decorators.mark_unbacked(tensor, 0)
        self._ran = False
        result = self._entry(*args, **kwargs)
        if not self._ran:
            raise Unchecked("torch.compile made no graph of it, so it ran eagerly")
        return result


class Exported:
    """A function through torch.export and AOTInductor, which happens at its first call."""

    graphs = 1

    def __init__(self, fn: Callable[..., Any], setting: Setting, calls: list[Call]) -> None:
        shapes = {tuple(t.shape for t in tensors(call)) for call in calls}
        self._dynamic = setting.sizes in ("dynamic", "unbacked") or len(shapes) > 1
        self._fn = fn
        self._model: Any = None
        self._result: Any = None

    def _build(self, call: Call) -> Any:
        outer = self

        class Flat(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.fn = outer._fn

            def forward(self, *flat: torch.Tensor) -> Any:
                each = iter(flat)
                args, kwargs = map_tensors(lambda _: next(each), call)
                outer._result = self.fn(*args, **kwargs)
                return tuple(tensor for _, tensor in named_tensors(outer._result))

        flat = tuple(tensors(call))
        free = (tuple([torch.export.Dim.AUTO] * t.dim() for t in flat),) if self._dynamic else None
        with tempfile.TemporaryDirectory() as folder:
            exported = torch.export.export(Flat(), flat, dynamic_shapes=free)
            path = torch._inductor.aoti_compile_and_package(
                exported, package_path=f"{folder}/m.pt2"
            )
            return torch._inductor.aoti_load_package(path)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._model = self._model or self._build((args, kwargs))
        results = iter(self._model(*tensors((args, kwargs))))
        return map_tensors(lambda _: next(results), self._result)
