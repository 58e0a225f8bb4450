"""Records the graphs that a function's calls go through."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from ..graphs.captured import Captured
from ..process.errors import discarding_errors
from ..replay.compilers import Compiled
from ..replay.function import Program
from ..replay.setting import Setting
from ..tensors.calls import Call


def capture(fn: Callable[..., Any], calls: list[Call], setting: Setting) -> list[Captured]:
    """Returns the graphs that the calls go through, each with the inputs that eager gives it."""
    graphs: list[Captured] = []

    def backend(gm: GraphModule, _: Any) -> Callable[..., Any]:
        graphs.append(captured := Captured.of(gm))

        def run(*args: Any) -> Any:
            captured.keep(captured.inputs_for(args))
            return gm(*args)

        return run

    with (
        setting.applied(),
        discarding_errors("capturing"),
    ):  # a failure to trace is itself the fault
        compiled = Compiled(fn, setting, backend)
        for call in calls:
            Program(fn, call).run(compiled)
    return graphs
