"""Keeps our wrappers' frames out of the places that torch names in its guards and errors."""

from __future__ import annotations

import functools
from pathlib import Path

from torch.fx.experimental import symbolic_shapes

from .edit import Edit, Function


@functools.cache
def _uninteresting_files(original: Function) -> set[str]:
    return original() | {str(path) for path in Path(__file__).parent.parent.rglob("*.py")}


def install(edit: Edit) -> None:
    edit.wrap(symbolic_shapes, "uninteresting_files", _uninteresting_files)
