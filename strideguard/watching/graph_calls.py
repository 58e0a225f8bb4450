"""Stands between Dynamo and each graph that it has compiled, and picks the calls to check."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ..intercept import op_interceptors
from ..process import gpu
from ..process.busy import is_checking
from ..process.errors import Unchecked
from ..replay import effects
from ..replay.graph import aside
from ..replay.graph_info import Backend, GraphInfo
from ..report.reasons import Note, Reason
from ..tensors import limits
from .call_check import CallCheck, History
from .novelty import Novelty
from .session import SESSIONS, Session

_SPARE_CALLS = 16  # in place of those that overflow: `GradScaler` halves its scale from 2**16


def watched(gm: GraphModule, trace: Any, compile: Callable[[], Any]) -> Any:
    """Compiles, and returns a function that checks its calls. `trace` is Dynamo's `OutputGraph`."""
    session, info = SESSIONS[-1], None
    with session.guarding("a graph"):
        backend = Backend(trace.compiler_fn)
        info = None if backend.is_eager else GraphInfo(gm, backend, trace.param_name_to_source)
    compiled = compile()
    if info is None or not info.devices:  # without a tensor, it only switches modes
        return compiled
    graph = _Graph(info, compiled)
    is_due = graph.is_due

    def run(*args: Any) -> Any:
        if SESSIONS and is_due(SESSIONS[-1], args):
            return graph.checked_call(SESSIONS[-1], args)
        return compiled(*args)

    return run


def _stays(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


class _Graph:
    def __init__(self, info: GraphInfo, compiled: Callable[..., Any]) -> None:
        self.info, self.compiled = info, compiled
        guesses = [False] if info.draws_as_eager else [True, False]
        self.history = History(f"the graph at {info.where}", guesses)
        self.calls = 0
        self.novelty = Novelty([], [])

    def _note(self, text: str) -> None:
        SESSIONS[-1].note(Note(Reason.LIMIT, self.history.subject, text))

    def is_due(self, session: Session, args: tuple[Any, ...]) -> bool:
        options = session.options
        if not (options.compiled and options.compiled_calls):
            return False
        due = options.compiled_calls + min(self.history.overflows, _SPARE_CALLS)
        if self.novelty.is_new(args, self._note) or self.calls < due:
            return True
        return session.raises and bool(self.history.faults)

    def _look_at(self, args: tuple[Any, ...]) -> None:
        """Learns from the first call which inputs can be new to the graph later."""
        pairs = zip(self.info.captured.positions, self.info.fakes, strict=False)
        plain = [
            (n, f)
            for n, f in pairs
            if isinstance(args[n], Tensor) and not limits.unusual("", args[n])
        ]
        moving = [n for n, _ in plain if not _stays(args[n])]
        self.novelty = Novelty(moving, [n for n, fake in plain if fake._has_symbolic_sizes_strides])
        self.novelty.is_new(args, self._note)

    def _with_sizes_of(self, args: tuple[Any, ...]) -> Callable[..., Any]:
        """Returns the compiled code as a function of the inputs that the graph's copy takes."""
        positions = self.info.captured.positions
        sizes = {n: args[n] for n in set(range(len(args))).difference(positions)}

        def call(*inputs: Any) -> Any:
            given = sizes | dict(zip(positions, inputs, strict=True))
            return self.compiled(*(given[n] for n in sorted(given)))

        return call

    def _prepared(self, session: Session, args: tuple[Any, ...]) -> CallCheck:
        self.calls += 1
        if self.calls == 1:
            self._look_at(args)
        if self.info.obstacle:
            raise Unchecked(self.info.obstacle)
        if torch._C._are_functorch_transforms_active():
            raise Unchecked("it is called under a function transform")
        if gpu.is_capturing():
            raise Unchecked("it is called while a CUDA graph is captured")
        if self.info.has_cuda_graphs and self.info.needs_tape:
            raise Unchecked("a CUDA graph hides the results of the ops that may not run twice")
        with aside():
            inputs = self.info.captured.inputs_for(args)
            return CallCheck(session, self.info, self.history, inputs, self._with_sizes_of(args))

    def checked_call(self, session: Session, args: tuple[Any, ...]) -> Any:
        """Runs compiled code once on the program's own tensors, as it would run unwatched, and
        checks it.
        """
        check, subject = None, self.history.subject
        with session.guarding(subject):
            check = None if is_checking() else self._prepared(session, args)
        if check is None:
            return self.compiled(*args)
        op_interceptors.recall()
        inputs = self.info.captured.inputs_for(args)
        try:
            with effects.switched(check.reference.tape):
                result = self.compiled(*args)
        except Exception as error:
            with session.guarding(subject), aside():
                check.crashed(error)
            raise
        with session.guarding(subject), aside():
            check.returned(inputs, result)
        return result
