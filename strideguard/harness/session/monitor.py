"""Checks the custom ops and compiled functions of a program that runs unchanged."""

from __future__ import annotations

from contextlib import ExitStack

import torch
from torch._dynamo import eval_frame

from ...patches._infra.edit import Edit
from ..core.isolate import can_fork
from .findings import Findings, Options, Session
from .graph_calls import GraphCalls
from .op_calls import OpCalls


class Monitor(Session):
    """A context manager. `take()` gives what has been found since the last time."""

    def __init__(self, options: Options, interpret: bool = False) -> None:
        super().__init__(options, interpret)
        self._ops, self._graphs = OpCalls(self), GraphCalls(self)
        self._stack = ExitStack()

    def take(self) -> Findings:
        findings, self.findings = self.findings, Findings()
        return findings

    def __enter__(self) -> Monitor:
        can_fork()  # before the program's first compile can spoil it
        edit = Edit()
        for kind in (torch._ops.OpOverload, torch._ops.OpOverloadPacket):
            edit.wrap(kind, "__call__", self._ops.call)
        edit.wrap(torch._TorchCompileInductorWrapper, "__call__", self._graphs.compile)
        self._stack.enter_context(edit)
        # Dynamo is to pass over these frames, as it does over the torch functions that they wrap.
        for function in (torch._ops.OpOverload.__call__, self._ops.call):
            eval_frame.skip_code(function.__code__)
        if self.interpret:
            from ..triton.interpreter import interpreting

            self._stack.enter_context(interpreting())
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
