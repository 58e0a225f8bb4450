"""Writes standalone scripts that show a fault, with its sizes, strides and offsets."""

from __future__ import annotations

import ast
import functools
import inspect
import math
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..base.operators import is_custom
from ..process import source
from ..process.modules import load
from ..tensors import storage
from ..tensors.calls import Call
from ..tensors.copies import is_hosts
from ..tensors.derived import places_of
from . import standalone
from .report import Fault

_ANNOTATION = re.compile(r"(:| ->) Any\b")  # without them, a script imports nothing but torch
MOST_VALUES = 4096  # a larger tensor is filled at random, except a graph's indices
# For kernels that were interpreted. It stands before the import of any.
DEVICE = """
import os
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
os.environ["TRITON_INTERPRET"] = str(int(DEVICE == "cpu"))
"""
_PLAIN = (type(None), bool, int, float, str, torch.dtype, torch.layout, torch.memory_format)


def _any_source(value: Any, interpreted: bool = False) -> str:
    if isinstance(value, Tensor):
        return tensor_source(value, any_integers=True, interpreted=interpreted)
    if isinstance(value, (list, tuple, dict)):  # of a subclass
        kind: Any = next(each for each in (list, tuple, dict) if isinstance(value, each))
        return literal(kind(value), functools.partial(_any_source, interpreted=interpreted))
    return repr(value)


def literal(value: Any, other: Callable[[Any], str] = _any_source) -> str:
    """Returns source code for an argument. `other` gives that of tensors and of other objects."""
    if type(value) in (list, tuple, torch.Size):
        items = "".join(f"{literal(item, other)}, " for item in value)
        return f"[{items.rstrip(', ')}]" if isinstance(value, list) else f"({items.rstrip()})"
    if type(value) is dict:
        pairs = (f"{literal(key, other)}: {literal(item, other)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if isinstance(value, torch.device):
        return f"torch.{value!r}"
    return repr(value) if type(value) in _PLAIN else other(value)


def _data(tensor: Tensor, used: Sequence[Tensor], most_values: int, any_integers: bool) -> str:
    """Returns the values in its storage.

    Of a large one, only those that the `used` tensors hold.
    """
    whole = storage.whole(tensor)
    count, at = sum(each.numel() for each in used), ""
    is_part = len(whole) > max(MOST_VALUES, 2 * count)
    is_long = (count if is_part else len(whole)) > most_values
    if tensor.is_complex() or (tensor.is_floating_point() and is_long):
        return f"data={len(whole)}"
    if any_integers and is_long and tensor.numel():
        low, high = (int(bound) for bound in torch.aminmax(tensor.long()))
        draws = f"{low}, {min(high + 1, 2**63 - 1)}, ({len(whole)},)"
        return f"data=torch.randint({draws}, generator=torch.Generator().manual_seed(0))"
    if is_part:
        places = torch.cat([places_of(each).flatten() for each in used]).unique()
        whole, at = whole[places], f", at={places.tolist()}, length={len(whole)}"
    values = whole.tolist()
    if tensor.is_floating_point():
        values = [float(f"{value:.7g}") for value in values]
    return f"data={literal(values)}{at}"


def tensor_source(
    tensor: Tensor,
    most_values: int = MOST_VALUES,
    used: Sequence[Tensor] = (),
    any_integers: bool = False,
    interpreted: bool = False,
) -> str:
    data = _data(tensor, used or [tensor], most_values, any_integers)
    parts = [tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), tensor.dtype]
    options = {
        "grad": tensor.requires_grad,
        "dynamic": sorted(
            {
                *getattr(tensor, "_dynamo_weak_dynamic_indices", ()),
                *getattr(tensor, "_dynamo_dynamic_indices", ()),
            }
        ),
        "unbacked": sorted(getattr(tensor, "_dynamo_unbacked_indices", ())),
    }
    given = "".join(f", {key}={value}" for key, value in options.items() if value)
    device = "DEVICE" if interpreted and not is_hosts(tensor) else f"'{tensor.device}'"
    return f"tensor({', '.join(map(str, parts))}, {device}{given}, {data})"


def _definitions_in_main(module: Any) -> str:
    return "\n\n".join(map(ast.unparse, source.definitions_in(inspect.getsource(module))))


def imports(modules: Iterable[Any]) -> str:
    """Returns code that imports these from their files, but for Python's and torch's own."""
    lines = []
    for module in dict.fromkeys(modules):
        file = getattr(module, "__file__", None)
        if module.__name__ == "__main__":
            lines.append(_definitions_in_main(module) if file else "")
        elif file and module.__name__.partition(".")[0] not in {"torch", *sys.stdlib_module_names}:
            lines.append(f"load({module.__name__!r}, {str(Path(file).resolve())!r})")
    return "\n".join(lines)


def definitions(ops: Iterable[Any]) -> str:
    """Returns code that defines the custom ops again, by importing the modules that did."""
    return imports(module for op in ops if is_custom(op) for module in source.modules_of(op))


def _helpers_of(code: str) -> list[str]:
    """Returns the source of the helpers that the code calls, and of those that they call."""
    known = {"load": load, **vars(standalone)}
    sources = {
        name: _ANNOTATION.sub("", inspect.getsource(f))
        for name, f in known.items()
        if inspect.isfunction(f)
    }
    texts = [code]
    for text in texts:
        called = (sources[name] for name in sources if re.search(rf"(?<![\w.]){name}\(", text))
        texts += [each for each in called if each not in texts]
    return texts[1:]


def verdict_of(fault: Fault) -> tuple[str, str, float] | None:
    """Returns what holds a script's values to the distance that the fault has exceeded."""
    if fault.measure is None or fault.allowed is None:
        return None
    return fault.kind, fault.measure, float(f"{fault.allowed:.3g}")


def script(message: str, *parts: str) -> str:
    """Returns a whole script: a description, the helpers that the parts call, and the parts."""
    body = "\n\n\n".join(part.strip() for part in parts if part.strip())
    helpers = _helpers_of(body)
    about = f"{message} (torch {torch.__version__})"
    comment = textwrap.fill(
        " ".join(about.split()), 100, initial_indent="# ", subsequent_indent="# "
    )
    printable = "".join(c if c.isprintable() or c == "\n" else "?" for c in comment)
    head = f"# -*- coding: utf-8 -*-\n{printable}\nimport torch"
    return "\n\n\n".join([head, *(helper.strip() for helper in helpers), body]) + "\n"


def of_call(
    op: Any, args: Any, kwargs: Any, fault: Fault, gradients: Any = None, interpreted: bool = False
) -> str:
    """Returns one call of an op, against its fake or against the same call on contiguous copies."""
    text = functools.partial(_any_source, interpreted=interpreted)
    check = "against_fake" if fault.kind == "fake" else "against_contiguous"
    extra = "" if gradients is None else f", {literal(gradients, text)}"
    if verdict := verdict_of(fault):
        extra += f", verdict={verdict}"
    call = f"args = {literal(tuple(args), text)}\nkwargs = {literal(kwargs, text)}\n"
    call += f"{check}(torch.ops.{op}, args, kwargs{extra})"
    return script(f"{op}: {fault.message}", DEVICE if interpreted else "", definitions([op]), call)


def calls_function(calls: list[Call], values: bool = True) -> str:
    """Returns a function that makes the calls' arguments afresh.

    Without `values`, floats are random.
    """

    bases: dict[int, str] = {}

    def one(arg: Any, args: Any) -> str:
        if not isinstance(arg, Tensor):
            return literal(arg)
        base = arg._base
        views = [t for t in args if isinstance(t, Tensor) and t._base is base]
        if base is None or len(views) < 2 or arg.requires_grad or base.dtype != arg.dtype:
            return tensor_source(arg, MOST_VALUES * values)
        name = f"base{len(bases)}"
        data = (
            bases.get(id(base)) or f"({name} := {tensor_source(base, MOST_VALUES * values, views)})"
        )
        bases.setdefault(id(base), name)
        place = f"{tuple(arg.shape)}, {arg.stride()}, {arg.storage_offset()}"
        return f"{data}.as_strided({place})"

    rows = ["(\n" + "".join(f"    {one(a, args)},\n" for a in args) + "),\n" for args, _ in calls]
    return f"def calls():\n    return [\n{textwrap.indent(''.join(rows), ' ' * 8)}    ]"
