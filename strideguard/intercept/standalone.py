"""Sees the graphs that a program hands to Inductor itself."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.fx import GraphModule

from ..base.edit import Edit, Function
from ..graphs.backend import Backend
from .graphs import ONLY_LOADED, Interposer, Listener, around, in_a_backend, is_in_a_backend

MODULE = "torch._inductor"
_STANDALONE = "torch._inductor.standalone_compile"  # the package has a function by that name too


def _told(listener: Listener, gm: Any, examples: Any, config: Any) -> Interposer | None:
    from ..graphs.captured import copy_of, fill_in_values, value_of

    if is_in_a_backend():
        return None
    with listener.guarding("a graph"):
        graph = copy_of(gm.graph)
        copy = GraphModule(gm, graph)
        if all(value_of(node) is None for node in graph.nodes):
            fill_in_values(copy, examples)
        return listener.graph(copy, Backend("inductor", dict(config or {})), {})
    return None


def install(edit: Edit, listener: Listener) -> None:
    def standalone_compile(
        original: Function, gm: Any, example_inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        config = (kwargs.get("options") or {}).get("config_patches")
        interposer = _told(listener, gm, example_inputs, config)
        with in_a_backend():
            artifact = original(gm, example_inputs, *args, **kwargs)
        if interposer:  # it can still be saved, which goes by its attributes
            kind, run = type(artifact), around(interposer, artifact.__call__)
            artifact.__class__ = type(kind.__name__, (kind,), {"__call__": staticmethod(run)})
        return artifact

    def compile(original: Function, gm: Any, example_inputs: Any, options: Any = None) -> Any:
        interposer = _told(listener, gm, example_inputs, options)
        with in_a_backend():
            return around(interposer, original(gm, example_inputs, options))

    def load(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not is_in_a_backend():
            listener.unseen("an artifact of standalone_compile", ONLY_LOADED)
        return original(*args, **kwargs)

    module = sys.modules[_STANDALONE]
    edit.wrap(module, "standalone_compile", standalone_compile)
    edit.wrap(module.CompiledArtifact, "load", load)
    edit.wrap(torch._inductor, "compile", compile)
