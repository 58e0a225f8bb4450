"""Checks the first calls of each graph that a program compiles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ...activation import registry
from ...patches._infra import lines
from ...patches._infra.edit import Function
from ..compiled.blame import blame_graph
from ..compiled.graphs import Captured, source_of
from ..compiled.setting import Setting
from ..core import limits
from ..core.busy import checking, is_checking
from ..core.program import Program, compare_runs
from ..core.report import Fault, Report, add, brief, note
from .effects import has_side_effects
from .findings import Session


class GraphCalls:
    def __init__(self, session: Session) -> None:
        self.session = session

    def compile(
        self, original: Function, backend: Any, /, model_: Any, inputs_: Any, **kwargs: Any
    ) -> Any:
        if is_checking():
            return original(backend, model_, inputs_, **kwargs)
        graph = Captured.of(model_)  # before Inductor rewrites it
        compiled = original(backend, model_, inputs_, **kwargs)
        setting = Setting(
            registry.wanted(), interpret=self.session.interpret, config=backend.config
        )
        calls = 0

        def run(*args: Any) -> Any:
            nonlocal calls
            if (
                self.session.options.compiled
                and calls < self.session.options.compiled_calls
                and not is_checking()
            ):
                calls += 1
                with self.session.lock, checking():
                    self._check_graph(graph, compiled, args, setting)
            return compiled(*args)

        return run

    def _check_graph(
        self, graph: Captured, compiled: Callable[..., Any], args: tuple[Any, ...], setting: Setting
    ) -> None:
        where = next(filter(None, map(source_of, graph.steps)), None) or lines.here()
        report = Report(f"the graph at {where}")
        problem = limits.obstacle([(args, {})])
        if problem or has_side_effects(graph.gm):
            note(
                report, f"anything, because {problem or 'it has effects, which would happen again'}"
            )
            self.session.findings.keep(report)
            return
        program = Program(lambda *a: graph.gm(*(a[n] for n in graph.positions)), (args, {}))
        padded = setting.config.get("pad_outputs", torch._inductor.config.pad_outputs)
        try:
            with checking(False):  # so that the graph's custom ops are checked like any others
                want = program.eager()
        except Exception as error:
            note(report, f"anything, because it fails in eager: {brief(error)}")
            self.session.findings.keep(report)
            return
        self.session.findings.counts["compiled_calls"] += 1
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
        self.session.findings.keep(report)
