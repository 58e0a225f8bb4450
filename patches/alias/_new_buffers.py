"""Export copies an assigned buffer into the input that has the buffer's place among the module's.

After a buffer that is None, or for one that `forward` registers, that is another buffer or the
caller's tensor, which the program then overwrites. Here only the buffers that are inputs count.
"""

from __future__ import annotations

import threading
from typing import Any

from torch.export import _trace
from torch.nn import Module

from ...base import record
from ...base.edit import Edit, Function


class _Thread(threading.local):
    pending: tuple[Module, list[str], dict[str, str]] | None = None


_thread = _Thread()


def _only_inputs(mod: Module, inputs: list[str], assigned: dict[str, str]) -> None:
    others = [name for name, _ in mod._buffers.items() if name not in inputs]
    for name in assigned if others else ():
        record.note("alias.exported_data", f"the assignment to {name}", "hits no other tensor")
    for name in others if assigned else ():  # the program computes their values at each call
        assigned.pop(name, None)
        del mod._buffers[name]
        mod._buffers[name] = None


def _before_the_trace(original: Function, mod: Module, assigned_buffers: dict[str, str]) -> Any:
    inputs = [name for name, buffer in mod._buffers.items() if buffer is not None]
    _thread.pending = mod, inputs, assigned_buffers
    return original(mod, assigned_buffers)


def _before_the_count(original: Function, gm: Module) -> Any:
    pending, _thread.pending = _thread.pending, None
    if pending:
        _only_inputs(*pending)
    return original(gm)


def _export(original: Function, mod: Module, *args: Any, **kwargs: Any) -> Any:
    buffers, before = mod._buffers, dict(mod._buffers.items())
    try:
        return original(mod, *args, **kwargs)
    finally:
        _thread.pending = None
        if [*buffers.keys()] != [*before]:
            buffers.clear()
            buffers.update(before)


def install(edit: Edit) -> None:
    edit.wrap(_trace, "register_buffer_assignment_hook", _before_the_trace)
    edit.wrap(_trace, "_graph_input_names", _before_the_count)
    edit.wrap(_trace, "_non_strict_export", _export)
