"""`_emptiness` for `torch.export`, whose module is imported later than Dynamo, or never."""

from __future__ import annotations

from typing import Any

import torch

from ...base.edit import Edit, Function
from ._emptiness import traced


def _exported(
    original: Function, self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    if torch.compiler.is_dynamo_compiling():  # in control flow, whose ops Dynamo itself runs
        return original(self, func, types, args, kwargs)
    return traced(func, (args, kwargs), lambda given: original(self, func, types, *given))


def install(edit: Edit) -> None:
    from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler

    edit.wrap(_NonStrictTorchFunctionHandler, "__torch_function__", _exported)
