"""`while_loop` and `scan` refuse a body that returns its carry in another layout than it got.

The body is traced once, for the first value's strides: "Expected body_fn_output and carried_inputs
to have same metadata". Here it ends in a copy to those strides, where its own are others.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops import utils
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

from ...base import record
from ...base.compat import fake_rule_of
from ...base.edit import Edit, Function
from ...base.examples import example
from ...base.formats import in_words
from ...base.layouts import is_dense, is_strided, lies_in, may_overlap, order_of
from .._analysis.names import name_of
from .._hooks.tracing import TRACED
from .._infra.demo import Demo, rand
from .._restride.copies import in_order
from . import _several_layouts as several

_NAME = "view.carries"


def _diff_meta(original: Function, meta1: Any, meta2: Any, *args: Any, **kwargs: Any) -> Any:
    """Only loops ask this, of what goes into their body and what comes out."""
    if not record.thread.in_inductor and example(meta1.stride or ()) != example(meta2.stride or ()):
        record.note(_NAME, "a loop", "takes a carry whose layout changes")
    layout = {"stride": None, "memory_format": None}
    return original(meta1._replace(**layout), meta2._replace(**layout), *args, **kwargs)


def _order_of_clone(tensor: Tensor) -> list[int]:
    """torch traces the body on a clone of the carry."""
    return order_of(tensor.clone() if may_overlap(tensor) else tensor)


def _in_order(loop: str, value: Any, order: list[int]) -> Any:
    if lies_in(value, order) and example([value.storage_offset()]) == [0]:
        return value
    record.note_traced(_NAME, loop, f"keeps its carry {in_words(order)}", copies=True)
    return in_order(value, order, lambda op, *args, **kwargs: op(*args, **kwargs))


def _keeping_layouts(
    loop: str, body: Callable[..., Any], count: int, changed: list[bool]
) -> Callable[..., Any]:
    @functools.wraps(body, assigned=(), updated=())  # the trace names its inputs as the body does
    def run(*args: Any) -> Any:
        results = utils._maybe_run_with_interpreter(body)(*args)
        if not isinstance(results, (tuple, list)):
            return results
        carries = [
            _in_order(loop, new, _order_of_clone(old))
            if is_strided(old) and is_strided(new) and old.dim() == new.dim()
            else new
            for old, new in zip(args[:count], results, strict=False)
        ]
        changed.extend(map(operator.is_not, carries, results))
        return type(results)([*carries, *results[len(carries) :]])

    return run


def _rule_for(loop: str) -> Function:
    """The rules of both loops, in every mode, take the body and then a sequence of carries."""

    def rule(original: Function, *args: Any, **kwargs: Any) -> Any:
        at = next(n for n, arg in enumerate(args) if isinstance(arg, (tuple, list)))
        carries = args[at]
        if loop == "while_loop" and not kwargs.get("mutated_arg_indices"):
            with args[0]:  # the mode; Inductor would hold the body's results to a slice's gaps
                carries = type(carries)(
                    _in_order(loop, x, order_of(x)) if is_strided(x) and not is_dense(x) else x
                    for x in carries
                )
        changed: list[bool] = []
        body = _keeping_layouts(loop, args[at - 1], len(carries), changed)
        result = original(*args[: at - 1], body, carries, *args[at + 1 :], **kwargs)
        if any(changed):
            nodes = reversed(args[0].tracer.graph.nodes) if hasattr(args[0], "tracer") else ()
            several.mark(next((n for n in nodes if name_of(n).startswith(loop)), None))
        return result

    return rule


def install(edit: Edit) -> None:
    edit.need(utils, "_maybe_run_with_interpreter")
    edit.register(TRACED, several.refuse_in_export)
    edit.wrap(utils, "diff_tensor_meta", _diff_meta)
    for loop, names in {
        "while_loop": ("while_loop", "while_loop_stack_output"),
        "scan": ("scan",),
    }.items():
        module = import_module(f"torch._higher_order_ops.{loop}")
        for op in (getattr(module, f"{name}_op") for name in names):
            edit.wrap(op.python_key_table, ProxyTorchDispatchMode, _rule_for(loop))
            edit.wrap(*fake_rule_of(op), _rule_for(loop))


SYMPTOM = "crash: Expected body_fn_output and carried_inputs to have same metadata"


def demo(device: str) -> Demo:
    def fn(x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():  # the loop would trace, and refuse, in eager too
            return x.sin().sin().sum(0)
        start = torch.zeros((), dtype=torch.long, device=x.device)
        step = lambda n, y: (n + 1, y.contiguous().sin())  # noqa: E731
        return torch.while_loop(lambda n, y: n < 2, step, (start, x))[1].sum(0)

    return Demo(fn, [(rand(device, 6, 4).t(),)])
