"""Sees the calls that Python makes of ops that are not ATen's, and of no others.

An interceptor stands in the op's own slot for its C++ function, so it costs other ops nothing, and
costs its own op nothing once it has stepped out again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.jit import _builtins

from ..base.edit import Edit, Function
from ..base.operators import is_custom_namespace

OnCall = Callable[["OpInterceptor", tuple[Any, ...], dict[str, Any]], Any]
_interceptors: dict[
    int, OpInterceptor
] = {}  # by the id of the function; TorchScript remembers an interceptor's own id

# `redispatch_function` leaves a flag for the very next call into torch, which has to be the op's.
_is_redispatch = getattr(torch._C, "_peek_should_skip_torch_function", bool)


class OpInterceptor:
    def __init__(self, op: Any, on_call: OnCall) -> None:
        self.op, self.real, self.on_call = op, op._op, on_call
        self.quiet = 0  # calls in a row that have brought nothing new

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_redispatch():
            return self.real(*args, **kwargs)
        prior = torch._C._dynamo.eval_frame.set_eval_frame(None)
        try:
            return self.on_call(self, args, kwargs)
        finally:
            torch._C._dynamo.eval_frame.set_eval_frame(prior)

    def __hash__(self) -> int:  # which is the op's
        return hash(self.real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def step_in(self) -> None:
        self.quiet = 0
        if self.op._op is self.real:
            self.op._op = self

    def step_out(self) -> None:
        if self.op._op is self:
            self.op._op = self.real


def _place(op: Any, on_call: OnCall) -> None:
    name = op._name if isinstance(op, OpOverload) else op._qualified_op_name
    namespace = name.partition("::")[0]
    if isinstance(op._op, OpInterceptor) or not (
        is_custom_namespace(namespace) or "c10d" in namespace
    ):
        return
    interceptor = _interceptors.get(id(op._op)) or _interceptors.setdefault(
        id(op._op), OpInterceptor(op, on_call)
    )
    if isinstance(op, OpOverloadPacket):
        _builtins._register_builtin(interceptor, name)
    interceptor.step_in()


def install(edit: Edit, on_call: OnCall) -> None:
    """Puts an interceptor on every such op that there is, and, while the edit holds, on each new
    one.
    """

    def made(original: Function, op: Any, /, *args: Any, **kwargs: Any) -> None:
        original(op, *args, **kwargs)
        _place(op, on_call)

    edit.wrap(OpOverload, "__init__", made)
    edit.wrap(OpOverloadPacket, "__init__", made)
    edit.wrap(torch._ops, "_refresh_packet", made)
    if hasattr(OpOverload, "_enable_pyobj_dispatch"):  # which gives the op another function
        edit.wrap(OpOverload, "_enable_pyobj_dispatch", made)
    for namespace in list(vars(torch.ops).values()):
        for packet in list(getattr(namespace, "__dict__", {}).values()):
            for op in [packet, *vars(packet).values()] if type(packet) is OpOverloadPacket else ():
                if isinstance(op, (OpOverload, OpOverloadPacket)):
                    _place(op, on_call)


def recall() -> None:
    """Has those that have stepped out step in again."""
    for interceptor in list(_interceptors.values()):
        interceptor.step_in()


def withdraw() -> None:
    for interceptor in list(_interceptors.values()):
        interceptor.step_out()
