"""Makes a kernel that Inductor did not generate keep the promise about its result's strides.

After the call, the generated code compares strides, and copies only if they differ. torch's own
assertion still follows.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._inductor import ir
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.virtualized import V
from torch._ops import OperatorBase, OpOverload

from ...base import record
from ...base.edit import Edit, Function, Rules
from .._lowering.conform import ADVICE, CPP, PYTHON


def _producer(buffer: Any) -> OperatorBase | None:
    """The operator that allocates this buffer, if a copy of its result is as good as the result."""
    kernel = buffer.inputs[0] if isinstance(buffer, ir.MultiOutput) else buffer
    if isinstance(kernel, ir.WhileLoop) and kernel.stack_output:
        return torch.ops.higher_order.while_loop_stack_output
    op = getattr(kernel, "op_overload", None)
    # Not their subclasses: a collective's result is not ready yet, and a ComplexView is a view.
    plain = type(kernel) in (ir.FallbackKernel, ir.ExternKernelAlloc)
    if not plain or not isinstance(op, torch._ops.OpOverload):
        return None
    if "c10d" in op.namespace or any(result.alias_info for result in op._schema.returns):
        return None
    return op


def _define(wrapper: Any, source: str) -> None:
    while hasattr(wrapper, "parent_wrapper"):
        wrapper = wrapper.parent_wrapper
    if not hasattr(wrapper, "strideguard_defined"):
        wrapper.strideguard_defined = True
        wrapper.header.splice(source)


def _emit(buffer: ir.Buffer, wrapper: Any, patch: str, op: OperatorBase, warn: bool) -> None:
    name = buffer.get_name()
    size = wrapper.codegen_shape_tuple(buffer.get_size())
    stride = wrapper.codegen_shape_tuple(buffer.get_stride())
    node = next((n for n in buffer.origins if n.target is op), buffer.get_origin_node())
    what = f"the kernel returned other strides than were traced; {record.cost(True)}"
    record.add_check(check := record.action(patch, op, what, node))
    if V.graph.cpp_wrapper:
        _define(wrapper, CPP)
        label = json.dumps(str(op) if warn else "")
        wrapper.writeline(f"strideguard_conform({name}, {size}, {stride}, {label});")
    else:
        _define(wrapper, PYTHON)
        blame = f"torch.ops.{op}, {ADVICE!r}" if warn else "None, ''"
        call = f"_strideguard_conform({name}, {size}, {stride}, {blame}, {tuple(check)!a})"
        wrapper.writeline(f"if {name}.stride() != {stride}: {name} = {call}")


def _can_hold_a_copy(buffer: ir.Buffer) -> bool:
    """Overlapping strides cannot, so they are left to the assertion."""
    sizes, strides = buffer.get_size(), buffer.get_stride()
    overlaps = any(s == 0 and n != 1 for n, s in zip(sizes, strides, strict=True))
    return any(n != 1 for n in sizes) and 0 not in sizes and not overlaps


def _codegen_size_asserts(original: Function, self: Any, wrapper: Any) -> None:
    op = _producer(self)
    if op is not None and not getattr(V.graph, "fx_wrapper", False):
        for patch, rule in CONFORM:
            if isinstance(op, rule.kind) and rule.wanted(op) and _can_hold_a_copy(self):
                _emit(self, wrapper, patch, op, rule.warn)
                break
    original(self, wrapper)


def _hook(edit: Edit) -> None:
    edit.need(ir, "MultiOutput", "FallbackKernel", "ExternKernelAlloc", "WhileLoop")
    edit.need(PythonWrapperCodegen, "codegen_shape_tuple", "writeline", "header")
    edit.need(ir.ExternKernel, "op_overload")
    edit.need(ir.WhileLoop, "stack_output")
    edit.wrap(ir.ExternKernel, "codegen_size_asserts", _codegen_size_asserts)


class Conform(NamedTuple):
    """Holds the results of each operator that `wanted` accepts to their promised strides."""

    wanted: Callable[[Any], bool]
    warn: bool = False
    kind: type = OpOverload  # of the operators that `wanted` is asked about


CONFORM = Rules[Conform](_hook)
