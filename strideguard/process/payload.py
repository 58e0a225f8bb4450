"""Carries work to another interpreter, with the code, globals and settings that it depends on."""

from __future__ import annotations

import ast
import functools
import inspect
import io
import os
import pickle
import sys
import tokenize
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from ..activation import registry
from . import source
from .modules import load

_DATA = (torch.Tensor, torch.nn.Module, torch.dtype, torch.device, int, float, str, type(None))
# Of `torch.backends`. The older name for TF32 comes first: setting it overwrites the newer.
_FLAGS = (
    "cudnn.allow_tf32",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cuda.matmul.fp32_precision",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "mkldnn.enabled",
)
# An import of torch's test utilities freezes those flags.
_unfrozen = torch.backends.__allow_nonbracketed_mutation


class CannotIsolate(Exception):
    """The work cannot be carried over to a new interpreter."""


class Needs(NamedTuple):
    """What work depends on, beyond what unpickling it imports."""

    modules: Iterable[ModuleType] = ()
    functions: Iterable[Any] = ()  # the data that these name among their globals


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, CodeType) else ()


def _globals_of(functions: Iterable[Any]) -> dict[tuple[str, str], Any]:
    """Returns the data among their globals, by module and name.

    Functions of the same package that they name are followed.
    """
    found: dict[tuple[str, str], Any] = {}
    queue = [f for f in map(inspect.unwrap, functions) if inspect.isfunction(f)]
    for function in queue:
        module = function.__globals__.get("__name__", "")
        for name in function.__globals__.keys() & _names_in(function.__code__):
            value = function.__globals__[name]
            if inspect.isfunction(value):
                value = inspect.unwrap(value)
                is_near = str(value.__module__).partition(".")[0] == module.partition(".")[0]
                if is_near and inspect.isfunction(value) and value not in queue:
                    queue.append(value)
            elif all(isinstance(leaf, _DATA) for leaf in tree_leaves(value)):
                found[module, name] = value
    return found


def _owner(flag: str) -> tuple[Any, str]:
    *path, name = flag.split(".")
    return functools.reduce(getattr, path, torch.backends), name


class _Settings:
    def __init__(self) -> None:
        self.flags: dict[str, Any] = {}
        self.precision = "highest"
        # Torch refuses to read an older name once a newer one has been set otherwise.
        with suppress(RuntimeError):
            self.precision = torch.get_float32_matmul_precision()
        for flag in _FLAGS:
            with suppress(RuntimeError):
                self.flags[flag] = getattr(*_owner(flag))
        self.gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self.dtype, self.device = torch.get_default_dtype(), torch.get_default_device()
        self.is_deterministic = torch.are_deterministic_algorithms_enabled()
        self.only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
        self.has_grad, self.is_inference = (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
        )
        casting = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        self.autocast = {device: torch.get_autocast_dtype(device) for device in casting}
        self.patches = registry.wanted()

    def set(self) -> None:
        torch.set_float32_matmul_precision(self.precision)
        with _unfrozen():
            for flag, value in self.flags.items():
                setattr(*_owner(flag), value)
        torch.set_default_dtype(self.dtype)
        torch._C._set_deterministic_algorithms(self.is_deterministic, warn_only=self.only_warns)
        if self.gpu is not None:
            torch.cuda.set_device(self.gpu)

    def enter(self, stack: ExitStack) -> None:
        self.set()
        if self.device.type != "cpu":
            stack.enter_context(self.device)
        stack.enter_context(registry.only(self.patches))
        stack.enter_context(torch.inference_mode(self.is_inference))
        stack.enter_context(torch.set_grad_enabled(self.has_grad))
        for device, dtype in self.autocast.items():
            stack.enter_context(torch.autocast(device, dtype))


@functools.cache
def _define(module: str, file: str) -> None:
    if module != "__main__":
        return load(module, file)
    with tokenize.open(file) as script:  # with its own name and lines, which Triton reads
        tree = ast.Module(source.definitions_in(script.read()), [])
    exec(compile(tree, file, "exec", dont_inherit=True), vars(sys.modules[module]))


class Payload:
    def __init__(self, work: Any, needs: Needs) -> None:
        self.path, self.folder = sys.path, os.getcwd()
        self.environment = {**os.environ, "STRIDEGUARD_WATCH": ""}
        files = {module.__name__: getattr(module, "__file__", None) for module in needs.modules}
        self.files = {name: os.path.realpath(file) for name, file in files.items() if file}
        self.settings, payload = _Settings(), io.BytesIO()
        try:  # unlike pickle, it keeps shared storage
            torch.save((work, _globals_of(needs.functions)), payload)
        except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
            raise CannotIsolate(str(error)) from error
        self.payload = payload.getvalue()

    def open_here(self, stack: ExitStack) -> Any:
        """Returns a copy of the work in the sender's own process, with its settings as sent."""
        stack.callback(_Settings().set)
        self.settings.enter(stack)
        return torch.load(io.BytesIO(self.payload), weights_only=False)[0]

    def open(self, stack: ExitStack) -> Any:
        """Returns the work, with the settings of its sender in force until the stack is closed."""
        sys.path[:] = self.path
        os.chdir(self.folder)
        os.environ.clear()
        os.environ.update(self.environment)
        for module, file in self.files.items():
            _define(module, file)
        work, data = torch.load(io.BytesIO(self.payload), weights_only=False)
        for (module, name), value in data.items():
            if module in sys.modules:
                setattr(sys.modules[module], name, value)
        self.settings.enter(stack)
        return work
