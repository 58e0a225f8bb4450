"""Keeps our wrappers' frames out of the places that torch names in its guards and errors."""

from __future__ import annotations

import functools

from torch.fx.experimental import symbolic_shapes

from ...base.edit import Edit, Function
from .salt import sources


@functools.cache
def _uninteresting_files(original: Function) -> set[str]:
    return original() | set(map(str, sources()))


def install(edit: Edit) -> None:
    edit.wrap(symbolic_shapes, "uninteresting_files", _uninteresting_files)
