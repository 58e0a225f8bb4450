"""Sees Dynamo's graphs: those of torch.compile, DDP, compiled autograd and `aot_compile`."""

from __future__ import annotations

import functools
import operator
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from ..base.edit import Edit, Function
from ..graphs.backend import Backend
from . import frames
from .graphs import ONLY_LOADED, Code, Interposer, Listener, around, in_a_backend

MODULE, AHEAD_OF_TIME = "torch._dynamo", "torch._dynamo.aot_compile"
_COMPILE_FX = "torch._inductor.compile_fx"


class _Thread(threading.local):
    ahead: Callable[[GraphModule, Any], None] | None = None  # while `aot_compile` traces


_thread = _Thread()


def _learning_config(backend: Backend) -> Edit:
    """Has another backend's settings noted, where it calls Inductor with some of its own."""
    edit, thread = Edit(), threading.get_ident()

    def compile_fx(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            backend.config.update(torch._inductor.config._get_dict(skip_default=True))
        return original(*args, **kwargs)

    if backend.name != "inductor" and _COMPILE_FX in sys.modules:
        edit.wrap(sys.modules[_COMPILE_FX], "compile_fx", compile_fx)
    return edit


def _unboxed(gm: GraphModule) -> GraphModule | None:
    """If the graph takes a list first, as compiled autograd's does, returns one of its items."""
    box = next(iter(gm.graph.find_nodes(op="placeholder")), None)
    if box is None or not isinstance(values := box.meta.get("example_value"), list):
        return None
    graph = Graph()
    items = [graph.placeholder(f"{box.name}{n}") for n in range(len(values))]
    for item, value in zip(items, values, strict=True):
        item.meta["example_value"] = value
    copies: dict[Any, Any] = {box: items}
    for node in gm.graph.nodes:
        if node.target is operator.getitem and copies.get(node.all_input_nodes[0]) is items:
            copies[node] = items[node.args[1]]
        elif node is not box:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return GraphModule(gm, graph)


def _around_boxed(interposer: Interposer, compiled: Code, length: int) -> Code:
    """Compiled code empties the list, so that each tensor is freed after its last use."""
    interposer.take(lambda *flat: compiled(list(flat[:length]), *flat[length:]))

    def run(box: list[Any], *rest: Any) -> Any:
        if not interposer.wants((*box, *rest)):
            return compiled(box, *rest)
        flat = *box, *rest
        box.clear()
        return interposer.call(flat)

    return run


def _watched(
    listener: Listener, gm: GraphModule, backend: Backend, sources: Any, compile: Callable[[], Code]
) -> tuple[Code, Interposer | None]:
    interposer = unboxed = None
    with listener.guarding("a graph"):
        unboxed = _unboxed(gm)
        interposer = listener.graph(unboxed or gm, backend, sources)
    if interposer is None:
        return compile(), None
    length = unboxed and len(gm.graph.find_nodes(op="placeholder")[0].meta["example_value"])
    with in_a_backend(), _learning_config(backend):
        compiled = compile()
    if length is not None:
        return _around_boxed(interposer, compiled, length), None
    return around(interposer, compiled), interposer


def _note_trace(listener: Listener, trace: Any, parts: list[Interposer | None]) -> None:
    with listener.guarding("the Python of a graph"):
        frames.note_trace(trace, next(filter(None, parts), None), is_split=len(parts) > 1)


def _on_compile(
    listener: Listener, original: Function, trace: Any, gm: GraphModule, *args: Any, **kwargs: Any
) -> Any:
    """`trace` is Dynamo's `OutputGraph`."""
    compile = functools.partial(original, trace, gm, *args, **kwargs)
    backend, sources = Backend.behind(trace.compiler_fn), trace.param_name_to_source
    if _thread.ahead:
        _thread.ahead(gm, sources)
        return compile()
    if trace.export:
        return compile()
    if (splitter := backend.splitter) is None:
        run, interposer = _watched(listener, gm, backend, sources, compile)
        _note_trace(listener, trace, [interposer])
        return run
    # Each part is a graph of its own, since its gradients leave before the next part's backward.
    inner, parts = splitter.backend_compile_fn, []

    def compile_part(part: GraphModule, /, *args: Any, **kwargs: Any) -> Code:
        compile = functools.partial(inner, part, *args, **kwargs)
        run, interposer = _watched(listener, part, backend, sources, compile)
        parts.append(interposer)
        return run

    with ExitStack() as stack:
        stack.callback(setattr, splitter, "backend_compile_fn", inner)
        splitter.backend_compile_fn = compile_part
        run = compile()
    _note_trace(listener, trace, parts)
    return run


def install(edit: Edit, listener: Listener) -> None:
    from torch._dynamo import compiled_autograd
    from torch._dynamo.output_graph import OutputGraph

    def call_user_compiler(original: Function, self: Any, gm: Any, *args: Any, **kw: Any) -> Any:
        return _on_compile(listener, original, self, gm, *args, **kw)

    def enable(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        listener.compiled_autograd()
        return original(*args, **kwargs)

    edit.wrap(OutputGraph, "call_user_compiler", call_user_compiler)
    edit.wrap(compiled_autograd, "_enable", enable)


def install_ahead_of_time(edit: Edit, listener: Listener) -> None:
    """That traces first, and then calls the backend itself."""

    def aot_compile_fullgraph(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        backend = Backend.behind(kwargs["backend"] if "backend" in kwargs else args[3])
        found: list[Interposer | None] = [None]

        def on_graph(gm: GraphModule, sources: Any) -> None:
            _thread.ahead = None
            with listener.guarding("a graph"):
                found.append(listener.graph(gm, backend, sources))

        _thread.ahead = on_graph
        try:
            with in_a_backend():
                function = original(*args, **kwargs)
        finally:
            _thread.ahead = None
        with listener.guarding("a function from aot_compile"):
            names, name = function.fn.__globals__, function._artifacts.backend_id
            names[name] = around(found[-1], names[name])
        return function

    def deserialize(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        listener.unseen("a function from aot_compile", ONLY_LOADED)
        return original(*args, **kwargs)

    module = sys.modules[AHEAD_OF_TIME]
    edit.wrap(module, "aot_compile_fullgraph", aot_compile_fullgraph)
    edit.wrap(module.AOTCompiledFunction, "deserialize", deserialize)
