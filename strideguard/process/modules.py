"""Imports a module from its file. Repro scripts contain this function as text."""

from typing import Any


def load(name: str, file: str) -> None:
    import importlib.util
    import pathlib
    import sys

    depth = name.count(".") + file.endswith("__init__.py")
    sys.path.insert(0, str(pathlib.Path(file).parents[depth]))
    try:
        importlib.import_module(name)
    except ModuleNotFoundError:  # it was loaded from its file under a made-up name
        sys.path.insert(0, str(pathlib.Path(file).parent))
        spec: Any = importlib.util.spec_from_file_location(name, file)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
