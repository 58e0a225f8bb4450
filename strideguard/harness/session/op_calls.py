"""Checks the calls that a program makes of custom ops."""

from __future__ import annotations

import collections
from typing import Any

import torch

from ...patches._infra.edit import Function
from ...patches._infra.operators import is_custom_namespace
from ..core import limits
from ..core.busy import checking, is_checking
from ..core.report import Layout, Report
from ..core.trees import map_tensors, tensors
from ..op.check import check_op, overload_of
from .effects import is_effectful
from .findings import Session


class OpCalls:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._reports: dict[Any, dict[str, Report]] = collections.defaultdict(dict)

    def call(self, original: Function, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = op._name if isinstance(op, torch._ops.OpOverload) else op._qualified_op_name
        if is_custom_namespace(name.partition("::")[0]) and not is_checking():
            self._check_op(op, (args, kwargs))
        return original(op, *args, **kwargs)

    @torch.compiler.disable
    def _check_op(self, op: Any, call: Any) -> None:
        tracing = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack()
        if tracing or not self.session.options.ops or torch._C._are_functorch_transforms_active():
            return
        if any(torch._subclasses.fake_tensor.is_fake(t) or t.is_meta for t in tensors(call)):
            return
        try:
            op = overload_of(op, call)
        except RuntimeError:  # the call itself is about to say so
            return
        if not tensors(call):
            return
        with self.session.lock, checking():
            self.session.findings.ops.add(str(op))
            if is_effectful(op):
                self.session.findings.note(
                    f"{op}, because it has effects, which would happen again"
                )
            elif problem := limits.obstacle([call]):
                self.session.findings.note(f"{op}, because {problem}")
            else:
                self._check_distinct(op, call)

    def _check_distinct(self, op: Any, call: Any) -> None:
        shapes = map_tensors(lambda t: (Layout.of(t), t.dtype, t.device, t.requires_grad), call)
        key, reports = repr((shapes, self.session.options.layouts)), self._reports[op]
        if key not in reports:
            if len(reports) >= self.session.options.op_calls:
                self.session.findings.note(
                    f"{op}, beyond its first {self.session.options.op_calls} distinct calls"
                )
                return
            options = {
                "layouts": self.session.options.layouts,
                "timeout": self.session.options.timeout,
            }
            reports[key] = report = check_op(
                op,
                *call,
                raise_exception=False,
                interpret=self.session.interpret,
                isolate=True,
                **options,
            )
            self.session.findings.counts.update({"op_calls": 1, "layouts": len(report.checked)})
        self.session.findings.keep(reports[key])
