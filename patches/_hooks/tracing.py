"""Lets rules edit each graph that `make_fx` has traced, for any backend, a subgraph too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental import proxy_tensor

from ...base.edit import Edit, Function, Rules


def _dispatch_trace(original: Function, *args: Any, **kwargs: Any) -> GraphModule:
    gm = original(*args, **kwargs)
    # Arithmetic on sizes would add nodes, and the tracer's function mode slows each `.stride()`.
    with proxy_tensor.disable_proxy_modes_tracing(), torch._C.DisableTorchFunction():
        changed = [rule(gm) for _, rule in TRACED]
    if any(changed):
        gm.recompile()
    return gm


def _hook(edit: Edit) -> None:
    edit.wrap(proxy_tensor, "dispatch_trace", _dispatch_trace)


TRACED = Rules[Callable[[GraphModule], bool]](_hook)  # it returns whether it changed the graph
