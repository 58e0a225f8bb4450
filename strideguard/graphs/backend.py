"""The compiler of a graph."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Backend:
    name: str
    config: dict[str, Any] = field(default_factory=dict)  # of Inductor, beyond the global one
    is_eager: bool = False
    splitter: Any = None  # DDP's optimizer, which has the compiler make a part for each bucket

    @classmethod
    def behind(cls, compiler: Any) -> Backend:
        """Returns the compiler behind Dynamo's wrappers of it."""
        splitter = None
        while True:
            owner = getattr(compiler, "__self__", None)
            if inner := getattr(compiler, "_torchdynamo_orig_backend", None):
                compiler = inner
            elif hasattr(owner, "backend_compile_fn"):
                splitter, compiler = owner, owner.backend_compile_fn  # type: ignore[union-attr]
            else:
                break
        function = getattr(compiler, "compiler_fn", compiler)
        name = getattr(compiler, "compiler_name", None) or getattr(compiler, "__name__", "")
        config = dict(getattr(compiler, "config", {})) if name == "inductor" else {}
        for_debugging = getattr(function, "__module__", "") == "torch._dynamo.backends.debugging"
        return cls(name, config, for_debugging and not name.startswith("aot_"), splitter)
