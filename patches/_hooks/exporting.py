"""Lets rules see each call of a program as `torch.export` traces it, in control flow too, and
then the whole graph.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import PreDispatchTorchFunctionMode

from ...base.edit import Edit, Function, Rules

Arguments = tuple[Any, dict[str, Any]]
Call = Callable[[Arguments], Any]


def _torch_function(
    original: Function, self: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    # Dynamo traces control flow first, and runs those ops itself.
    if torch.compiler.is_dynamo_compiling() or not torch.compiler.is_exporting():
        return original(self, func, types, args, kwargs)

    def run(arguments: Arguments) -> Any:
        return original(self, func, types, *arguments)

    call: Call = run
    for _, rule in EXPORTED:
        call = partial(rule, self.tracer, func, call)
    return call((args, kwargs or {}))


def _hook(edit: Edit) -> None:
    edit.need(PreDispatchTorchFunctionMode, "tracer")
    edit.wrap(PreDispatchTorchFunctionMode, "__torch_function__", _torch_function)


def _produce(original: Function, /, **named: Any) -> Any:
    """Until here, export finds nodes by their names, such as what is assigned to a buffer."""
    for _, rule in FINISHED:
        rule(named["gm"], named["graph_signature"].user_inputs)
    return original(**named)


def _hook_the_end(edit: Edit) -> None:
    edit.wrap(import_module("torch.export._trace"), "_produce_aten_artifact", _produce)


# A rule gets the tracer, the function, what calls that, and the arguments, and returns the result.
EXPORTED = Rules[Callable[[Any, Any, Call, Arguments], Any]](_hook)
# A rule gets the graph, and the names of the inputs that are no parameters or buffers.
FINISHED = Rules[Callable[[GraphModule, Collection[str]], None]](_hook_the_end)
