"""`explain`: what the patches do to a program."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ..activation import registry
from ..base import record
from ..base.edit import Edit, Function
from ..base.record import Action
from ..process.busy import checking
from ..process.errors import Unchecked
from ..replay.compilers import Compiled, Exported, uncompiled
from ..replay.function import Program, initialised
from ..replay.setting import Setting
from ..report.report import count
from ..tensors.calls import Call, as_call
from ..tensors.limits import obstacle
from ..tensors.trees import tensors

FORMAT = 1


@dataclass(frozen=True)
class Explanation:
    subject: str
    actions: list[Action]
    patched: bool  # whether any patch was on

    def __str__(self) -> str:
        if not self.patched:
            return f"{self.subject}: no patch is active, so it was compiled as on stock torch"
        if not self.actions:
            return (
                f"{self.subject}: no patch acted, so with these arguments it needs no strideguard"
            )
        head = f"{self.subject}: {count(len(self.actions), 'action')}"
        return "\n  ".join([head, *map(str, self.actions)])

    def to_json(self) -> str:
        head = {"format": FORMAT, "torch": torch.__version__, "subject": self.subject}
        actions = [action._asdict() for action in self.actions]
        return json.dumps({**head, "patched": self.patched, "actions": actions}, indent=2)


def _all_frames(original: Function, tracer: Any, /, *args: Any) -> Any:
    """Keeps every frame.

    torch.export keeps only the frames of methods named `forward`, and so loses a function's.
    """
    before, tracer._record_forward_stack_traces_only = (
        tracer._record_forward_stack_traces_only,
        False,
    )
    try:
        return original(tracer, *args)
    finally:
        tracer._record_forward_stack_traces_only = before


def _run(fn: Callable[..., Any], call: Call, setting: Setting) -> tuple[list[Action], list[Action]]:
    """Returns the actions, and the checks that were put into the generated code."""
    frames = Edit()
    if setting.export:
        frames.wrap(torch.fx.proxy.TracerBase, "_filter_traceback_frames", _all_frames)
    with frames, setting.applied(), torch.no_grad() if setting.export else nullcontext():
        with record.muted():  # its eager run compiles any torch.cond
            program = Program(fn, call)
        compiled = Exported(fn, setting, [call]) if setting.export else Compiled(fn, setting)
        with record.listening() as actions, record.listening(checks=True) as checks:
            program.run(compiled)
    return actions, checks


def explain(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    export: bool = False,
) -> Explanation:
    """Compile `fn` afresh, run it on copies of the arguments, and say what the patches did.

    Backward counts too, if grad mode is on and an output requires a gradient.

    Args:
        export: use torch.export and AOTInductor in place of torch.compile.

    Raises:
        ValueError: the arguments cannot be copied, or nothing of `fn` compiles.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function or a module, not {type(fn).__name__}")
    fn, call, patches = uncompiled(fn), as_call(args, kwargs), registry.wanted()
    subject = getattr(fn, "__qualname__", type(fn).__name__)
    try:
        if tensors(call) and (problem := obstacle([call])):
            raise Unchecked(problem)
        with checking(), initialised(fn, call):
            actions, checks = _run(fn, call, Setting(patches, export=export))
            if export and checks:  # a package cannot say which of them acted, but Python can
                with torch.no_grad():
                    heard, checks = _run(fn, call, Setting(patches))
                actions += [each for each in heard if each in checks]
    except Unchecked as why:
        raise ValueError(f"cannot explain {subject}: {why}") from None
    return Explanation(subject, actions, bool(patches))
