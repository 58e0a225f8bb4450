"""Checks the custom ops and compiled functions of a program that runs unchanged."""

from __future__ import annotations

import collections
import dataclasses
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch.fx import GraphModule

from .. import registry
from ..patches.shared.edit import Edit, Function
from . import fakes, layouts, limits, source
from .blame import blame_graph
from .busy import checking, is_checking
from .graphs import Captured, source_of
from .isolate import can_fork
from .operator import check_op, overload_of
from .program import Program
from .report import Fault, Layout, Report, add, brief, note
from .setting import Setting
from .trees import map_tensors, tensors
from .trial import compare_runs


@dataclasses.dataclass(frozen=True)
class Options:
    ops: bool = True
    compiled: bool = True
    layouts: Any = "all"
    op_calls: int = 10  # distinct calls of each op
    compiled_calls: int = 3  # first calls of each graph
    timeout: float = 60.0

    def __post_init__(self) -> None:
        layouts.choose(self.layouts)


@dataclasses.dataclass
class Findings:
    """What one stretch of a program has brought to light."""

    faults: list[Fault] = dataclasses.field(default_factory=list)
    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    ops: set[str] = dataclasses.field(default_factory=set)
    not_checked: list[str] = dataclasses.field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        faults = [dataclasses.asdict(fault) for fault in self.faults]
        return {
            **vars(self),
            "faults": faults,
            "counts": dict(self.counts),
            "ops": sorted(self.ops),
        }


def _has_side_effects(gm: GraphModule) -> bool:
    """Whether running the graph again would do more than write to the copies of its inputs."""
    graphs = [module.graph for module in gm.modules() if isinstance(module, GraphModule)]
    return any(_is_effectful(node.target) for graph in graphs for node in graph.nodes)


def _is_effectful(op: Any) -> bool:
    if isinstance(op, torch._ops.OpOverloadPacket):
        return any(_is_effectful(getattr(op, name)) for name in op.overloads())
    if isinstance(op, torch._ops.OperatorBase):
        return "c10d" in str(op) or bool(torch._higher_order_ops.effects.has_effects(op))
    return "distributed" in (getattr(op, "__module__", None) or "")


class Monitor:
    """A context manager. `take()` gives what has been found since the last time."""

    def __init__(self, options: Options, interpret: bool = False) -> None:
        self.options, self.interpret = options, interpret
        self._findings = Findings()
        self._reports: dict[Any, dict[str, Report]] = collections.defaultdict(dict)
        self._lock = threading.RLock()
        self._stack = ExitStack()

    def take(self) -> Findings:
        findings, self._findings = self._findings, Findings()
        return findings

    def __enter__(self) -> Monitor:
        can_fork()  # before the program's first compile can spoil it
        edit = Edit()
        for kind in (torch._ops.OpOverload, torch._ops.OpOverloadPacket):
            edit.wrap(kind, "__call__", self._call_op)
        edit.wrap(torch._TorchCompileInductorWrapper, "__call__", self._compile)
        self._stack.enter_context(edit)
        # Dynamo is to pass over these frames, as it does over the torch functions that they wrap.
        for function in (torch._ops.OpOverload.__call__, self._call_op):
            eval_frame.skip_code(function.__code__)
        if self.interpret:
            from .interpreter import interpreting

            self._stack.enter_context(interpreting())
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _call_op(self, original: Function, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = op._name if isinstance(op, torch._ops.OpOverload) else op._qualified_op_name
        if not name.startswith(("aten:", "prim")) and not is_checking():
            self._check_op(op, (args, kwargs))
        return original(op, *args, **kwargs)

    @torch.compiler.disable
    def _check_op(self, op: Any, call: Any) -> None:
        tracing = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack()
        if tracing or not self.options.ops or torch._C._are_functorch_transforms_active():
            return
        if any(torch._subclasses.fake_tensor.is_fake(t) or t.is_meta for t in tensors(call)):
            return
        try:
            op = overload_of(op, call)
        except RuntimeError:  # the call itself is about to say so
            return
        if not fakes.is_custom(op) or not tensors(call):
            return
        with self._lock, checking():
            self._findings.ops.add(str(op))
            if _is_effectful(op):
                self._note(f"{op}, because it has effects, which would happen again")
            elif problem := limits.obstacle([call]):
                self._note(f"{op}, because {problem}")
            else:
                self._check_distinct(op, call)

    def _check_distinct(self, op: Any, call: Any) -> None:
        shapes = map_tensors(lambda t: (Layout.of(t), t.dtype, t.device, t.requires_grad), call)
        key, reports = repr((shapes, self.options.layouts)), self._reports[op]
        if key not in reports:
            if len(reports) >= self.options.op_calls:
                self._note(f"{op}, beyond its first {self.options.op_calls} distinct calls")
                return
            options = {"layouts": self.options.layouts, "timeout": self.options.timeout}
            reports[key] = report = check_op(
                op, *call, raise_exception=False, interpret=self.interpret, isolate=True, **options
            )
            self._findings.counts.update({"op_calls": 1, "layouts": len(report.checked)})
        self._keep(reports[key])

    def _keep(self, report: Report) -> None:
        for text in report.not_checked:
            self._note(f"{report.subject}: {text}")
        known = {(f.kind, f.op, f.argument) for f in self._findings.faults}
        self._findings.faults += [
            f for f in report.faults if (f.kind, f.op, f.argument) not in known
        ]

    def _note(self, text: str) -> None:
        if text not in self._findings.not_checked:
            self._findings.not_checked.append(text)

    def _compile(
        self, original: Function, backend: Any, /, model_: Any, inputs_: Any, **kwargs: Any
    ) -> Any:
        if is_checking():
            return original(backend, model_, inputs_, **kwargs)
        graph = Captured.of(model_)  # before Inductor rewrites it
        compiled = original(backend, model_, inputs_, **kwargs)
        setting = Setting(registry.wanted(), interpret=self.interpret, config=backend.config)
        calls = 0

        def run(*args: Any) -> Any:
            nonlocal calls
            if self.options.compiled and calls < self.options.compiled_calls and not is_checking():
                calls += 1
                with self._lock, checking():
                    self._check_graph(graph, compiled, args, setting)
            return compiled(*args)

        return run

    def _check_graph(
        self, graph: Captured, compiled: Callable[..., Any], args: tuple[Any, ...], setting: Setting
    ) -> None:
        where = next(filter(None, map(source_of, graph.steps)), None) or source.here()
        report = Report(f"the graph at {where}")
        problem = limits.obstacle([(args, {})])
        if problem or _has_side_effects(graph.gm):
            note(
                report, f"anything, because {problem or 'it has effects, which would happen again'}"
            )
            self._keep(report)
            return
        program = Program(lambda *a: graph.gm(*(a[n] for n in graph.positions)), (args, {}))
        padded = setting.config.get("pad_outputs", torch._inductor.config.pad_outputs)
        try:
            with checking(False):  # so that the graph's custom ops are checked like any others
                want = program.eager()
        except Exception as error:
            note(report, f"anything, because it fails in eager: {brief(error)}")
            self._keep(report)
            return
        self._findings.counts["compiled_calls"] += 1
        try:
            got = program.run(compiled)
        except Exception as error:
            differences = [Fault("crash", brief(error))]
        else:
            differences, random = compare_runs(program, want, got, {"strides"} if padded else set())
            report.not_checked += [f"{name}, which is random" for name in random]
        if differences and not program.watch.wrong_fakes:
            fault = differences[0]
            graph.calls.clear()
            graph.record(args)
            if not blame_graph(fault, graph, setting):
                fault.source = where
            graph.calls.clear()
            add(report, fault, str(setting))
        for fault in program.watch.wrong_fakes:
            fault.source = fault.source or where
            add(report, fault, str(setting))
        self._keep(report)
