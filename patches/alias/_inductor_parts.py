"""`_parts` for Inductor, which counts a graph's inputs before it hands it to AOTAutograd."""

from __future__ import annotations

from typing import Any

from torch._inductor import compile_fx

from ...base.edit import Edit, Function
from ._parts import in_parts


def _compile(
    original: Function, model_: Any, example_inputs_: Any, *args: Any, **kwargs: Any
) -> Any:
    return in_parts(model_, example_inputs_, lambda *part: original(*part, *args, **kwargs))


def install(edit: Edit) -> None:
    edit.wrap(compile_fx, "_maybe_wrap_and_compile_fx_main", _compile)
