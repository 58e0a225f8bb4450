"""Sees AOTInductor packages: as they are built, on their examples, and when loaded after that."""

from __future__ import annotations

import hashlib
import io
import os
import sys
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from ..base.edit import Edit, Function
from ..graphs.backend import Backend
from ..process.errors import Unchecked
from ..process.memory import need_room
from ..tensors.copies import Copier, copied
from .graphs import Interposer, Listener, in_a_backend, is_in_a_backend

BUILDER, LOADER = "torch._inductor.debug", "torch._inductor.package"
_SUBJECT = "an AOTInductor package"
_END = 2**16  # bytes, which hold the archive's list of files with their checksums
aten = torch.ops.aten
# Stock export drops a `contiguous()` that its example did not need, and the view after it raises.
_RESHAPES = {aten.view.default: aten.reshape.default, aten.view_as.default: aten.reshape_as.default}


def _digest(package: Any) -> str:
    """Identifies a package by its content, in a file or in a buffer."""
    if isinstance(package, (str, os.PathLike)):
        with open(package, "rb") as file:
            return _digest(file)
    before = package.tell()
    try:
        package.seek(max(package.seek(0, os.SEEK_END) - _END, 0))
        return hashlib.sha256(package.read()).hexdigest()
    finally:
        package.seek(before)


def _flat_examples(program: Any) -> list[Any]:
    args, kwargs = program.example_inputs
    return program._get_flat_args_with_check(args, kwargs)[0]


def _as_the_package(program: Any, examples: list[Any]) -> tuple[GraphModule, bool]:
    """Returns the program as a graph from tensors to a flat tuple, with copies of its weights.

    It leaves those as they are. The flag says whether the package updates its own.
    """
    from ..graphs.captured import fill_in_values, is_written, value_of

    module, graph, copier = program.module(check_guards=False), Graph(), Copier()
    inputs = zip(module.graph.find_nodes(op="placeholder"), examples, strict=True)
    copies: dict[Node, Any] = {n: value for n, value in inputs if not isinstance(value, Tensor)}
    graph.output(tuple(tree_leaves(graph.graph_copy(module.graph, copies))))
    for node in graph.nodes:
        node.target = _RESHAPES.get(node.target, node.target)
    nodes = graph.find_nodes(op="get_attr")
    state = {node.target: attrgetter(node.target)(module) for node in nodes}
    weights = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    for device in {tensor.device for tensor in weights.values()}:
        size = sum(tensor.nbytes for tensor in weights.values() if tensor.device == device)
        need_room(size, device, "a copy of its weights")
    gm = GraphModule(state | {name: copier(t.detach()) for name, t in weights.items()}, graph)
    fill_in_values(gm, [value for value in examples if isinstance(value, Tensor)])
    updated = [node for node in nodes if is_written(value_of(node))]
    for node in updated:
        with graph.inserting_after(node):
            clone = graph.call_function(torch.clone, (node,))
        node.replace_all_uses_with(clone, lambda user, clone=clone: user is not clone)
    if updated:
        gm.recompile()
        fill_in_values(gm, [value for value in examples if isinstance(value, Tensor)])
    return gm, bool(updated)


class _Built:
    def __init__(self, interposer: Interposer, is_stateful: bool) -> None:
        self.interposer, self.is_stateful = interposer, is_stateful
        self.loader: Any = None  # the latest; all are alike
        interposer.take(lambda *args: self.loader.boxed_run(list(args)))

    def call(self, loader: Any, args: tuple[Any, ...]) -> list[Any]:
        self.loader = loader
        with torch.no_grad():
            return list(self.interposer.call(args))


class _Loader:
    """Stands in for the runner of a loaded package."""

    def __init__(self, real: Any, built: _Built, listener: Listener) -> None:
        self._real, self._listener = real, listener
        self._built: _Built | None = built

    def __getattr__(self, name: str) -> Any:
        if self._built and ("constant" in name and not name.startswith("get")):
            self._built = None
            self._listener.unseen(_SUBJECT, "it has been given other weights")
        return getattr(self._real, name)

    def boxed_run(self, inputs: list[Any], *rest: Any) -> Any:
        if self._built and not rest and self._built.interposer.wants(tuple(inputs)):
            return self._built.call(self._real, tuple(inputs))
        return self._real.boxed_run(inputs, *rest)


class Packages:
    """Keeps the program of the last package that was built, and of any that has fallen back."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._built: dict[str, _Built] = {}

    def _check(self, program: Any, package: Any, config: Any) -> None:
        from torch._inductor.package import load_package

        digest, examples = _digest(package), _flat_examples(program)
        with torch.no_grad():
            gm, is_stateful = _as_the_package(program, examples)
            backend = Backend("aoti", {k: v for k, v in config.items() if "aot_inductor" not in k})
            interposer = self._listener.graph(gm, backend, {})
        if interposer is None:
            return
        self._built = {key: b for key, b in self._built.items() if b.interposer.has_fallen_back}
        built = _Built(interposer, is_stateful)
        try:
            with in_a_backend():
                is_a_buffer = hasattr(package, "getvalue")
                loader = load_package(
                    io.BytesIO(package.getvalue()) if is_a_buffer else package
                ).loader
        except Exception as error:
            raise Unchecked(f"it cannot be loaded here: {error}") from error
        args = copied(tuple(value for value in examples if isinstance(value, Tensor)))
        if interposer.wants(args):
            built.call(loader, args)
        built.loader, self._built[digest] = None, built

    def install_builder(self, edit: Edit) -> None:
        def build(
            original: Function, func: Any, exported_program: Any, *args: Any, **kwargs: Any
        ) -> Any:
            config = dict(kwargs.get("inductor_configs") or {})
            with in_a_backend():
                package = original(func, exported_program, *args, **kwargs)
            if self._listener.is_listening():
                with self._listener.guarding(_SUBJECT):
                    self._check(exported_program, package, config)
            return package

        edit.wrap(sys.modules[BUILDER], "aot_inductor_minifier_wrapper", build)

    def install_loader(self, edit: Edit) -> None:
        def load_package(original: Function, path: Any, *args: Any, **kwargs: Any) -> Any:
            model = original(path, *args, **kwargs)
            if is_in_a_backend() or not self._listener.is_listening():
                return model
            with self._listener.guarding(_SUBJECT):
                built = self._built.get(_digest(path)) if self._built else None
                if built is None:
                    raise Unchecked("it is only loaded, and its exported program is not at hand")
                if built.is_stateful or kwargs.get("device_index", -1) != -1:
                    raise Unchecked("its calls depend on a device or a state of its own")
                model.loader = _Loader(model.loader, built, self._listener)
            return model

        edit.wrap(sys.modules[LOADER], "load_package", load_package)
