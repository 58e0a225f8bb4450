"""Calls back when a module has finished importing."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Watcher:
    """A finder that leaves the finding to the others, and listens in on the loader."""

    def __init__(self, watched: Callable[[str], bool], on_import: Callable[[], None]) -> None:
        self._watched = watched
        self._on_import = on_import
        self._loaded: set[str] = set()

    def imported(self, name: str) -> bool:
        """Whether the module's body has run to its end."""
        if name not in sys.modules:
            return False
        spec = getattr(sys.modules[name], "__spec__", None)
        return name in self._loaded or not getattr(spec, "_initializing", False)

    def watch(self, on: bool) -> None:
        if on and self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        elif not on and self in sys.meta_path:
            # A new list: another thread may be walking the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not self._watched(name) or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _Listener(spec, self._finished)  # type: ignore[assignment]
                return spec
        return None

    def _finished(self, name: str) -> None:
        self._loaded.add(name)
        self._on_import()


class _Listener:
    def __init__(self, spec: ModuleSpec, finished: Callable[[str], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._finished = finished

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._finished(self._spec.name)
