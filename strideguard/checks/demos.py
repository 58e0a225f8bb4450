"""Runs the small program that a patch carries."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

import torch
from torch._inductor.graph import GraphLowering

from ..base.edit import Edit
from ..blame.trial import trial
from ..patches._infra.demo import Demo
from ..replay.compilers import Compiled
from ..replay.function import Program
from ..replay.setting import Setting


@contextmanager
def generated_code() -> Iterator[list[str]]:
    """Yields a list that gets the source of each graph that Inductor compiles within the block."""
    sources: list[str] = []
    edit = Edit()
    edit.replace(GraphLowering, "save_output_code", sources.append)
    with edit:
        yield sources


def warm_up(device: str) -> None:
    """Do once, before forking, the seconds of work that come with the first compile."""
    if device == "cpu":
        x = torch.ones(2, 2, requires_grad=True)
        trial(
            lambda x: x.sin() @ x, [((x,), {})], Setting(frozenset(), config={"compile_threads": 1})
        )


def _with_its_caller(demo: Demo) -> Callable[..., Any]:
    if demo.then is None:
        return demo.fn
    caller = torch.compiler.disable(demo.then)
    return lambda *args: caller(*demo.fn(*args))


def symptom(name: str, device: str, patches: frozenset[str], interpret: bool = False) -> str | None:
    """Returns what goes wrong in the patch's demo with these patches on, or None if nothing does.

    A crash has its error after a colon.
    """
    torch.manual_seed(0)
    demo: Demo = import_module(f"strideguard.patches.{name}").demo(device)
    sizes = "dynamic" if demo.dynamic else "auto"
    config = {**demo.config, "compile_threads": 1}
    setting = Setting(
        patches,
        sizes,
        export=demo.export,
        interpret=interpret,
        config=config,
        fullgraph=not demo.then,
    )
    with generated_code() as sources, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        outcome = trial(_with_its_caller(demo), [(args, {}) for args in demo.calls], setting)
    if outcome.error:
        with suppress(RuntimeError):  # a compile that fails inside a `jvp` leaves its level open
            torch._C._exit_dual_level(level=0)
        return f"crash: {outcome.error}"
    if outcome.differences:
        return "wrong strides" if outcome.differences[0].kind == "strides" else "wrong numbers"
    if demo.code and not demo.code("\n".join(sources)):
        return "wasteful layout"
    if demo.strides:
        with setting.applied():
            compiled = Compiled(demo.fn, setting)
            for args in demo.calls:
                if (
                    Program(demo.fn, (args, {})).run(compiled).values["values", "output"].stride()
                    != demo.strides
                ):
                    return "wrong strides"
    return None
