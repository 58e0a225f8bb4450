"""Compares a compiled function with its Python, which shows what Dynamo itself has got wrong: a
constant, a stride or a branch in the trace, or a guard that misses a change.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..compare import thresholds
from ..compare.compare import compare
from ..compare.distance import Gap
from ..compare.runner import Facts
from ..compare.runs import Key, Run
from ..intercept.frames import FrameCall
from ..process import ranks
from ..process.errors import Unchecked
from ..replay.function import seeds_for
from ..replay.graph import GraphRunner, aside, gradients_of
from ..replay.python import run_aside
from ..report.report import Fault, LayoutError, Report
from ..tensors.trees import named_tensors
from . import policy
from .call_check import CallCheck
from .graph_calls import WatchedGraph
from .regions import Region

# Python launches these kernels past every mode, or compiles their bodies, or calls NumPy for them.
_OUT_OF_REACH = re.compile(
    r"triton_kernel|numpy|^wrapped_|^(cond|switch|while_loop|scan|associative_scan|map_impl)$"
    r"|flex_attention|invoke_subgraph"
)
_FIX = (
    "the graph is not what the Python does now: Dynamo has traced it wrongly, or has missed a "
    "change since then, such as a new hook; after a change, call torch.compiler.reset()"
)


@dataclass(frozen=True)
class _AgainstPython(GraphRunner):
    """The graph in eager. It draws what the Python does, which is under test and runs only once."""

    @property
    def facts(self) -> Facts:
        return super().facts._replace(can_retry=False)

    def draw_alike(self) -> bool:
        return True


class _Checked(NamedTuple):
    check: CallCheck
    inputs: Sequence[Any]
    outputs: dict[int, str]  # the names of the graph's, by their id
    result: Any  # which keeps those alive
    in_eager: Run | None  # the graph's forward


class FrameCheck:
    def __init__(self, graph: WatchedGraph, where: str) -> None:
        self._graph, self._info, self._where = graph, graph.info, where
        self.subject = f"the Python at {where}"
        self._checked: dict[int, _Checked] = {}  # by thread, from the graph's call to the return
        self._report: Report | None = None
        self._runs_in_python = False

    @property
    def obstacle(self) -> str | None:
        info = self._info
        if info.needs_tape or info.has_wrappers:
            return "it has tensor subclasses, or ops that may not run twice"
        if info.captured.lifted or any(map(_OUT_OF_REACH.search, [*info.called, *info.names])):
            return "it reaches tensors in a way that cannot be kept from the program's"
        return None

    def begin(self) -> Callable[[FrameCall], Any]:
        self._graph.on_checked = self._on_checked
        return self._call

    def _on_checked(self, check: CallCheck, inputs: Sequence[Any], result: Any) -> None:
        outputs = {id(tensor): name for name, tensor in named_tensors(result, "output")}
        self._checked[threading.get_ident()] = _Checked(
            check, inputs, outputs, result, check.take_eagers()
        )

    def _call(self, call: FrameCall) -> Any:
        if self._runs_in_python:
            return call.run(call.python)
        region = Region.current()
        result = call.run(call.compiled)
        if not self._checked or not (checked := self._checked.pop(threading.get_ident(), None)):
            return result
        session, fault = checked.check.session, None
        with checked.check.guard(self.subject):
            fault = self._first_fault(call, checked, result)
        if fault is None:
            return result
        report = self._tell(checked.check, fault)
        if not (session.falls_back or session.stops_at(report)):
            return result
        with aside():
            checked.check.reference.undo(checked.inputs)
        if not session.falls_back:
            raise LayoutError(report)
        if self._info.writes_with_history:
            policy.give_up(report, Unchecked("the call has changed an input beyond its values"))
        if region:
            region.forget_since()
        checked.check.expect_no_backward()
        self._runs_in_python = True
        session.say(
            f"the program gets eager's results: the function at {self._where} now runs as Python; "
            "that costs what compiling had gained"
        )
        return call.run(call.python)

    def _tell(self, check: CallCheck, fault: Fault) -> Report:
        if self._report is None:
            fault.source, fault.fix = self._where, _FIX
            fault.seen_with = list(filter(None, [ranks.name()]))
            self._report = Report(self.subject, [fault], ["a call of the program's"])
            self._graph.history.is_wrong = True
            check.session.announce(f"the function at {self._where}", fault)
        check.session.keep(self._report)
        return self._report

    def _first_fault(self, call: FrameCall, checked: _Checked, result: Any) -> Fault | None:
        reference = checked.check.reference
        python, written = run_aside(lambda: call.run(call.python), reference, checked.inputs)
        inputs = reference.named(checked.inputs)
        want = Run.of(written, python)
        got = Run.of({name: inputs[name] for name in written}, result)
        sides = [{*run.plain, *run.outputs} for run in (want, got)]
        # An object that Dynamo has rebuilt may lack attributes, such as those that cache a value.
        if odd := next((name for name in sides[0] ^ sides[1] if "." not in name), None):
            return Fault("values", f"{odd} is there on one side only", argument=odd)
        for name in want.plain.keys() & got.plain.keys():
            if (ours := got.plain[name]) != (theirs := want.plain[name]):
                return Fault("values", f"{name} is {ours!r}, in eager {theirs!r}", argument=name)
        if lost := next(iter(want.ends.keys() & got.outputs.keys() - got.ends.keys()), None):
            return Fault("gradient", f"{lost} needs no gradient, and in eager does", argument=lost)
        return self._of_values(checked, want, got) or self._of_gradients(checked, want, got)

    def _of_values(self, checked: _Checked, want: Run, got: Run) -> Fault | None:
        """Where they differ, the Python is set against the graph in eager, which rounds alike."""
        gaps = {
            key: Gap(got.values[key], value)
            for key, value in want.values.items()
            if key in got.values
        }
        tolerances = {key: thresholds.tolerance([gap.want.dtype]) for key, gap in gaps.items()}
        apart = [key for key, gap in gaps.items() if not gap.is_near(tolerances[key])]
        of_the_graph: dict[Key, Key] = {}

        def fault_in(key: Key) -> Fault:
            return Fault(key[0], f"{key[1]} {gaps[key].in_words(tolerances[key])}", argument=key[1])

        for key in apart:
            name = checked.outputs.get(id(got.values[key])) if key[0] == "values" else key[1]
            if name:
                of_the_graph[key[0], name] = key
            elif not gaps[key].is_near(thresholds.tolerance(self._info.dtypes)):
                if checked.check.reference.has_drawn():
                    raise Unchecked(f"{key[1]} is random, and no result of the graph")
                return fault_in(key)
        python = Run({key: want.values[own].detach() for key, own in of_the_graph.items()})
        runner = _AgainstPython(checked.check.reference.in_eager())
        fault = self._against_the_graph(runner, python, checked.in_eager)
        if fault is None:
            return None
        return fault_in(of_the_graph[fault.kind, str(fault.argument)]).with_verdict_of(fault)

    def _of_gradients(self, checked: _Checked, want: Run, got: Run) -> Fault | None:
        """Compares them where Dynamo has traced an autograd function's backward.

        That needs a backward of the Python that reaches none of the program's nodes and hooks.
        """
        reference = checked.check.reference
        leaves = {name: reference.named(checked.inputs)[name] for name in reference.trained}
        ends = {checked.outputs.get(id(t)): want.ends.get(name) for name, t in got.ends.items()}
        if "autograd_function_apply" not in self._info.called or not (ends and leaves):
            return None
        is_apart = len(leaves) == 1 or all(tensor.is_leaf for tensor in leaves.values())
        has_hooks = any(t._backward_hooks or t.retains_grad for t in leaves.values())
        is_whole = all(name and end is not None for name, end in ends.items())
        if has_hooks or not (is_apart and is_whole) or any(self._info.may_write):
            raise Unchecked("its own backward could reach the program's")
        results: Any = [*ends.values()]
        seeds: Any = dict(zip(ends, seeds_for(results), strict=True))
        found = torch.autograd.grad(
            results, [*leaves.values()], [*seeds.values()], allow_unused=True
        )
        python = gradients_of(dict(zip(leaves, found, strict=True)), leaves)
        return self._against_the_graph(_AgainstPython(reference.in_eager(), seeds, leaves), python)

    @staticmethod
    def _against_the_graph(
        runner: GraphRunner, python: Run, graph: Run | None = None
    ) -> Fault | None:
        if not python.values:
            return None
        graph = graph or runner.eager()
        graph = Run({key: graph.values[key] for key in python.values})
        comparison = compare(runner, graph, python, ignore=("strides", "aliasing"))
        if not comparison.faults and (notes := comparison.notes):
            raise Unchecked(notes[0])
        return next(iter(comparison.faults), None)
