"""What the compiler believes that a call returns, set against what it did return."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import (
    FakeTensorMode,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

from ..base.formats import looks_channels_last
from ..base.layouts import is_strided
from ..base.operators import is_custom
from ..process import source
from ..report.report import TORCH, YOUR_FAKE, Fault
from ..tensors.layout import Layout
from ..tensors.trees import map_tensors, named_tensors, tensors


@contextmanager
def errors_unlogged() -> Iterator[None]:
    """Silences fake mode.

    Fake mode logs each error that it raises, with a traceback. The report has the error.
    """
    log = logging.getLogger("torch._subclasses.fake_tensor")
    before, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = before


@contextmanager
def _faking(call: Any) -> Iterator[Any]:
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True)
    with errors_unlogged(), _disable_current_modes():
        fakes = map_tensors(lambda t: mode.from_tensor(t.detach()), call)
        with mode, enable_python_dispatcher(), torch.no_grad():
            yield fakes


def fake_call(op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Returns the result by the fake rule."""
    with _faking((args, kwargs)) as (fake_args, fake_kwargs):
        return op(*fake_args, **fake_kwargs)


def decomposed_call(op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Returns the result as it is traced with the decompositions that Inductor uses."""
    from torch._inductor.decomposition import select_decomp_table

    results = []
    with _faking((args, kwargs)) as call:

        def flat(*inputs: Tensor) -> None:
            each = iter(inputs)
            fake_args, fake_kwargs = map_tensors(lambda _: next(each), call)
            results.append(op(*fake_args, **fake_kwargs))

        make_fx(flat, select_decomp_table())(*tensors(call))
    return results[0]


def layout_of_fake(fake: Tensor, real: Tensor) -> Layout | None:
    """Returns the fake's layout with its symbols at the real sizes, if these settle them."""
    pairs = zip(fake.shape, real.shape, strict=False)
    known: dict[Any, Any] = {}
    for n, value in pairs:
        if isinstance(n, torch.SymInt) and len(free := (n.node.expr.subs(known)).free_symbols) == 1:
            with suppress(NotImplementedError, ValueError):  # not every size inverts
                known[next(iter(free))], *_ = sympy.solve(n.node.expr.subs(known) - value)

    def number(value: Any) -> Any:
        return value.node.expr.subs(known) if isinstance(value, torch.SymInt) else value

    try:
        parts = (fake.shape, fake.stride(), [fake.storage_offset()])
        size, stride, offset = (tuple(int(number(v)) for v in part) for part in parts)
        return Layout(size, stride, *offset)
    except TypeError:
        return None


def compare_with_fake(op: Any, real: Any, fake: Any, what: str = "fake") -> Fault | None:
    """Returns the first difference between the results, as a fault that says how to mend it."""
    results, fakes = list(named_tensors(real, "result")), tensors(fake)
    if len(results) != len(fakes):
        if not is_custom(op):  # ATen returns None for a gradient that nobody asked for
            return None
        return fake_fault(op, f"the {what} returns {len(fakes)} tensors, the kernel {len(results)}")
    for (name, result), promise in zip(results, fakes, strict=True):
        if not (is_strided(result) and is_strided(promise)):
            continue
        eager, traced = Layout.of(result), layout_of_fake(promise, result)
        if traced is None or (eager.size != traced.size and not is_custom(op)):
            continue
        if is_custom(op) and result.dtype != promise.dtype:
            return fake_fault(
                op, f"the {what} returns {promise.dtype}, the kernel {result.dtype}", name
            )
        if not eager.agrees_with(traced):
            differ = "strides" if eager.size == traced.size else "sizes"
            fault = fake_fault(
                op, f"the {what} promises other {differ} than the kernel returns", name
            )
            fault.eager, fault.traced = eager, traced
            if is_custom(op) and differ == "strides":
                fault.fix = f"{fault.fix}: {_allocation(eager)}"
            return fault
    return None


def _other_format(op: Any, real: Any, fake: Any, what: str) -> Fault | None:
    """Returns the first result from which later ops would take another memory format than from its
    fake.
    """
    for (name, result), promise in zip(named_tensors(real, "result"), tensors(fake), strict=False):
        strided = is_strided(result) and is_strided(promise)
        traced = layout_of_fake(promise, result) if strided else None
        if traced is None or not (eager := Layout.of(result)).agrees_with(traced):
            continue
        if len({looks_channels_last(each.size, each.stride) for each in (eager, traced)}) > 1:
            fault = fake_fault(op, f"the {what} suggests another memory format", name)
            fault.eager, fault.traced = eager, traced
            return fault
    return None


def first_difference(
    op: Any, args: Any, kwargs: Any, real: Any, formats: bool = False
) -> Fault | None:
    """Compare a call's results with its fake's and, for a built-in op, with its decomposition's.

    With `formats`, the strides of dimensions of size 1 count where they decide a memory format.
    """
    tracers = {"fake": fake_call} | ({} if is_custom(op) else {"decomposition": decomposed_call})
    for what, trace in tracers.items():
        fake = trace(op, args, kwargs)
        fault = compare_with_fake(op, real, fake, what)
        if fault := fault or (_other_format(op, real, fake, what) if formats else None):
            return fault
    return None


def _allocation(layout: Layout) -> str:
    if layout.in_words() == "contiguous":
        return "here x.new_empty(size), not torch.empty_like(x), which copies the strides of x"
    return "allocate as the kernel does, for example with torch.empty_like or empty_permuted"


def fake_fault(op: Any, message: str, argument: str | None = None) -> Fault:
    fault = Fault("fake", message, str(op), argument, owner=TORCH)
    if is_custom(op):
        where = source.of_function(source.fake_of(op))
        fault.owner = YOUR_FAKE
        fault.fix = f"make the fake{f' ({where})' if where else ''} return what the kernel does"
    return fault
