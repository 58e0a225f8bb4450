"""A function under torch.compile, or under torch.export and AOTInductor."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from typing import Any

import torch

from ..base.compat import call_with_known
from ..base.edit import Edit
from ..base.inference import end_blocks_on_errors, starts_a_block
from ..graphs.autocast import with_blocks
from ..process.errors import Unchecked
from ..tensors.calls import Call
from ..tensors.trees import map_tensors, named_tensors, tensors
from .setting import SIZES, Setting

Backend = Callable[[torch.fx.GraphModule, Any], Callable[..., Any]]


class Compiled:
    """A function under torch.compile, that knows whether it has run any compiled graph."""

    def __init__(
        self, fn: Callable[..., Any], setting: Setting, backend: Backend | None = None
    ) -> None:
        self.setting, self.graphs, self._ran = setting, 0, False
        self._backend = backend or torch._dynamo.lookup_backend(setting.backend)
        fn = with_blocks(fn)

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
        edit = Edit()
        if any(map(starts_a_block, gm.graph.nodes)):
            end_blocks_on_errors(edit)
        with edit:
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


def options_of(fn: Any) -> dict[str, Any]:
    """Returns the settings of Inductor that `mode=` and `options=` have given a compiled
    function.
    """
    given = (fn.get_compiler_config() if uncompiled(fn) is not fn else None) or {}
    usual = torch._inductor.config.get_config_copy()
    plain = {key: value for key, value in given.items() if isinstance(value, (int, float, str))}
    return {key: value for key, value in plain.items() if value != usual.get(key, value)}


def uncompiled(fn: Any) -> Any:
    if isinstance(fn, torch._dynamo.OptimizedModule):
        return fn._orig_mod
    is_compiled = hasattr(fn, "get_compiler_config") and not hasattr(fn, "__self__")
    return getattr(fn, "_torchdynamo_orig_callable", fn) if is_compiled else fn
