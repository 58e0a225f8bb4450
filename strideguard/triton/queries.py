"""A library's compiled ops from numbers to a number, which may ask CUDA's runtime about the device.

Some end the process if there is none. So each is first tried in a fork, unless its answer is known.
"""

from __future__ import annotations

import functools
from contextlib import ExitStack
from typing import Any

import torch
from torch._ops import OpOverload

from ..base.edit import Edit, Function
from ..base.operators import is_custom_namespace
from ..process.errors import Unchecked
from ..process.forking import can_fork, ending_of
from .device import PROPERTIES

_ANSWERS = {  # vLLM's
    "get_max_shared_memory_per_block_device_attribute": PROPERTIES.shared_memory_per_block_optin,
}


def _is_a_query(op: OpOverload) -> bool:
    schema = op._schema
    types = {str(each.type) for each in (*schema.arguments, *schema.returns)}
    return bool(schema.returns) and types <= {"int", "bool"}


def _kernel(op: OpOverload) -> Function:
    name = op._schema.name.partition("::")[2]
    is_safe = False

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_safe
        if name in _ANSWERS:
            return _ANSWERS[name]
        below = keys.remove(torch.DispatchKey.BackendSelect)
        call = functools.partial(op.redispatch, below, *args, **kwargs)
        if not (is_safe := is_safe or not can_fork() or bool(ending_of(call))):
            raise Unchecked(f"{op} ends the process without a real GPU")
        return call()

    return kernel


def install(stack: ExitStack) -> None:
    def look_up(original: Function, self: Any, op_name: str, /) -> Any:
        packet = original(self, op_name)
        if is_custom_namespace(self.name) and hasattr(packet, "overloads"):
            for op in filter(_is_a_query, (getattr(packet, each) for each in packet.overloads())):
                if not op.has_kernel_for_dispatch_key(torch.DispatchKey.BackendSelect):
                    library = torch.library.Library(self.name, "IMPL")
                    stack.callback(library._destroy)
                    library.impl(op, _kernel(op), "BackendSelect", with_keyset=True)
        return packet

    edit = Edit()
    edit.wrap(torch._ops._OpNamespace, "__getattr__", look_up)
    stack.enter_context(edit)
