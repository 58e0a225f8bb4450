"""Writes the script for a fault of a plain function, or of an autograd.Function.

It finds the function by its name, and calls it twice: as in the sample, and in the faulty layouts.
"""

from __future__ import annotations

import inspect
import io
import pickle
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from ..tensors.calls import Call
from ..tensors.copies import attributes_of
from ..tensors.layout import Layout
from . import repro
from .report import Fault

_MOST_INTEGERS = 2**16  # they are indices and tables, for which random ones are a poor stand-in
_MOST_BYTES = 2**16


class _Arguments(pickle.Pickler):
    """Turns arguments into source code, in which the tensors are those of a list `t`."""

    def __init__(self) -> None:
        self._bytes = io.BytesIO()
        super().__init__(self._bytes)
        self.tensors: dict[int, Tensor] = {}
        self.modules: list[str] = []

    def persistent_id(self, value: Any) -> int | None:
        if inspect.isclass(value) or inspect.isfunction(value):
            self.modules.append(value.__module__)
        if not isinstance(value, Tensor):
            return None
        self.tensors.setdefault(id(value), value)
        return list(self.tensors).index(id(value))

    def reducer_override(self, value: Any) -> Any:
        """An object of a local class, such as a test's mock, keeps only its attributes."""
        if "<locals>" in type(value).__qualname__ and not callable(value):
            return types.SimpleNamespace, (), vars(value)
        return NotImplemented

    def source(self, value: Any) -> str:
        """Of a tensor, or of an object that has no literal."""
        if isinstance(value, Tensor):
            return f"t[{self.persistent_id(value)}]"
        start = self._bytes.tell()
        self.clear_memo()
        self.dump(value)
        if self._bytes.tell() > _MOST_BYTES:
            raise pickle.PicklingError("too long for a script")
        return f"unpickled({self._bytes.getvalue()[start:]!r}, t)"

    def attributes(self) -> Iterator[str]:
        """Yields statements that attach those of the tensors so far, as far as they pickle."""
        for n, tensor in enumerate([*self.tensors.values()]):
            for name, value in attributes_of(tensor).items():
                with suppress(Exception):
                    repro.literal(value, _Arguments().source)  # a failure leaves imports behind
                    yield f"setattr(t[{n}], {name!r}, {repro.literal(value, self.source)})"


def _name_of(function: Any) -> tuple[Any, str] | None:
    """Returns the module in which a script finds it, and under what name."""
    owner = function.__self__ if inspect.ismethod(function) else function
    module = sys.modules.get(getattr(owner, "__module__", ""))
    name = getattr(owner, "__qualname__", "<unnamed>")
    if "<" in name or not getattr(module, "__file__", None):
        return None
    if owner is not function:
        return module, f"{name}.{function.__name__}"
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    return found and (module, f"{name}.__func__" if inspect.ismethod(found) else name)


def of_function(
    function: Any,
    call: Call,
    in_sample: Mapping[int, Tensor],
    fault: Fault,
    gradients: Sequence[Tensor] | None,
    interpreted: bool,
) -> str | None:
    """`in_sample` has, by their ids, the call's tensors in the layouts that are known to be right.

    There is no script if the function has no name to import, or an argument cannot be pickled.
    """
    if not (found := _name_of(function)):
        return None
    (module, name), arguments = found, _Arguments()
    try:
        given = [repro.literal(arg, arguments.source) for arg in call[0]]
        given += [f"**{repro.literal(call[1], arguments.source)}"] if call[1] else []
    except Exception:  # an object's own way to be pickled may raise anything
        return None

    setup = "".join(f"    {line}\n" for line in arguments.attributes())

    def text(tensor: Tensor) -> str:
        most = repro.MOST_VALUES if tensor.is_floating_point() else _MOST_INTEGERS
        return repro.tensor_source(tensor, most, any_integers=True, interpreted=interpreted)

    pairs = [(tensor, in_sample.get(key, tensor)) for key, tensor in arguments.tensors.items()]
    rows = "".join(f"        {text(usual)},\n" for _, usual in pairs)
    layouts = {
        n: (tensor.stride(), tensor.storage_offset())
        for n, (tensor, usual) in enumerate(pairs)
        if Layout.of(tensor) != Layout.of(usual)
    }
    extra = f", {repro.literal(gradients, text)}" if gradients else ""
    if verdict := repro.verdict_of(fault):
        extra += f", verdict={verdict}"
    others = [sys.modules[each] for each in arguments.modules if each in sys.modules]
    return repro.script(
        f"{fault.op}: {fault.message}",
        repro.DEVICE if interpreted else "",
        f"import sys\n{repro.imports([module, *others])}",
        f"def tensors():\n    return [\n{rows}    ]",
        f"def call(t):\n{setup}"
        f"    return sys.modules[{module.__name__!r}].{name}({', '.join(given)})",
        f"against_layouts(call, tensors, {layouts}{extra})",
    )
