"""Gives a tensor in Inductor's IR an exact layout: for free if it has none yet, else by a copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V

from ...base.edit import Edit
from ...base.examples import is_unbacked

_NAMES = "strideguard_names"


def need_forcing(edit: Edit) -> None:
    edit.need(ir, "as_storage_and_layout", "is_storage_and_layout", "InplaceCopyFallback")
    edit.need(ir, "ReinterpretView", "FixedLayout", "FlexibleLayout")
    edit.need(ir.ExternKernel, "require_exact_strides")
    edit.need(ir.MutationLayoutSHOULDREMOVE, "realize_into")
    edit.need(lowering, "empty_strided")


def learn_names(x: Any, like: torch.Tensor) -> None:
    """Notes what the IR calls the unbacked sizes of this traced value.

    A pass that traces an op again, as for a custom op that mutates, leaves the old names unbound.
    """
    if isinstance(x, ir.TensorBox) and len(x.get_size()) == like.dim():
        for have, size in zip(x.get_size(), like.shape, strict=True):
            old = size.node.expr if isinstance(size, torch.SymInt) and is_unbacked([size]) else None
            if isinstance(old, sympy.Symbol) and isinstance(have, sympy.Symbol):
                vars(V.graph).setdefault(_NAMES, {}).setdefault(old, have)


def expr(value: Any) -> Any:
    if not isinstance(value, torch.SymInt):
        return sympy.sympify(value)
    return value.node.expr.xreplace(getattr(V.graph, _NAMES, {}))


def has_old_names(values: Sequence[Any]) -> bool:
    return any(expr(each) != each.node.expr for each in values if isinstance(each, torch.SymInt))


def plain(stride: Any, sizes: Sequence[Any]) -> Any:
    """The stride with `Max(1, n)` read as `n`: they differ only if the tensor is empty."""
    stride = expr(stride)
    if stride.is_number:
        return stride
    simplify = V.graph.sizevars.simplify
    factors = {f for size in sizes for f in sympy.Mul.make_args(sympy.factor(expr(size)))}
    known = {simplify(expr(size)) for size in (*sizes, *factors)}

    def is_clamp(e: Any) -> bool:
        clamp = type(e).__name__ == "Max" and len(e.args) == 2 and e.args[0] == 1
        parts = sympy.Mul.make_args(sympy.factor(e.args[1])) if clamp else ()
        return clamp and (
            simplify(e.args[1]) in known or all(p.is_number or p in known for p in parts)
        )

    return stride.replace(is_clamp, lambda e: e.args[1])


def has_strides(x: ir.TensorBox, strides: Sequence[Any]) -> bool:
    """Whether `x` is in memory, for good, with these strides."""
    if not ir.is_storage_and_layout(x) or isinstance(x.get_layout(), ir.FlexibleLayout):
        return False
    # A view has the strides of its base, and is empty if that is.
    base = x.unwrap_view() if isinstance(x.data, ir.BaseView) else x
    sizes, sizevars = [*x.get_size(), *base.get_size()], V.graph.sizevars
    return all(
        sizevars.statically_known_leq(size, 1)
        or sizevars.statically_known_equals(plain(have, sizes), plain(want, sizes))
        for size, have, want in zip(x.get_size(), x.get_layout().stride, strides, strict=True)
    )


def is_in_memory(x: ir.IRNode) -> bool:
    """Whether `x` is a buffer or a view of one, so that giving it other strides takes a copy."""
    return ir.is_storage_and_layout(x.unwrap_view() if isinstance(x.data, ir.BaseView) else x)


def force(x: ir.TensorBox, strides: Sequence[Any], allow_padding: bool = False) -> ir.TensorBox:
    """`x` with these strides."""
    if not strides or has_strides(x, strides):
        return x
    if x.get_dtype().is_complex:  # Inductor generates no kernel for these
        return placed(x, strides)
    wanted = [plain(stride, x.get_size()) for stride in strides]
    forced = ir.ExternKernel.require_exact_strides(x, wanted, allow_padding=allow_padding)
    return forced if isinstance(forced, ir.TensorBox) else ir.TensorBox(forced)


def view_of(
    x: ir.TensorBox, sizes: Any, strides: Any, offset: Any, dtype: Any = None
) -> ir.TensorBox:
    """A window on the memory of `x`, with `offset` counted from the first element of `x`."""
    x.realize()
    storage, layout = ir.as_storage_and_layout(x)
    window = ir.FixedLayout(
        layout.device,
        dtype or layout.dtype,
        [sympy.expand(expr(s)) for s in sizes],
        [sympy.expand(expr(s)) for s in strides],
        sympy.expand(layout.offset + expr(offset)),
    )
    return ir.TensorBox(ir.ReinterpretView(data=storage, layout=window))


def write(source: ir.TensorBox, target: ir.TensorBox) -> None:
    if source.get_dtype().is_complex:
        ir.InplaceCopyFallback.create(target, source)
    else:
        ir.MutationLayoutSHOULDREMOVE.realize_into(source, target.data)


def end_of(sizes: Sequence[Any], strides: Sequence[Any], offset: Any) -> Any:
    """The place in the storage just after the last element."""
    if 0 in map(expr, sizes):
        return expr(offset)
    steps = ((expr(n) - 1) * expr(stride) for n, stride in zip(sizes, strides, strict=True))
    return expr(offset) + 1 + sum(steps)


def placed(x: ir.TensorBox, strides: Sequence[Any], offset: Any = 0) -> ir.TensorBox:
    """A copy of `x` in new memory, with these strides and this storage offset."""
    sizes = x.get_size()
    length = end_of(sizes, strides, offset)
    if not V.graph.sizevars.statically_known_geq(length, 0):  # an empty tensor
        length = sympy.Max(length, 0)
    memory = lowering.empty_strided([length], [1], dtype=x.get_dtype(), device=x.get_device())
    target = view_of(memory, sizes, strides, offset)
    write(x, target)
    return target
