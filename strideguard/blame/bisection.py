"""Turns "compiled differs from eager" into an op, a line and an owner.

The captured graph is cut short and compiled again, by bisection, until the shortest part that
still goes wrong is found. Its last op is guilty, unless the trace had left eager before that.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from ..base import lines
from ..base.operators import is_custom
from ..graphs.captured import Captured, name_of, origin_of, returned, source_of
from ..graphs.cuts import ancestry, on_its_own
from ..graphs.dropout import graph_without_dropout
from ..process import source
from ..process.errors import OutOfTime, discarding_errors
from ..replay.function import Program
from ..replay.setting import Setting
from ..report.report import YOUR_KERNEL, Fault
from ..tensors.calls import Call
from ..tensors.layout import Layout
from . import evidence, scripts
from .capture import capture
from .cures import add_cure
from .trial import OF_RESULTS, Outcome, fails


class _Guilty(NamedTuple):
    node: Node
    head: GraphModule  # the part of the graph that shows it
    outcome: Outcome


class _Repro(NamedTuple):
    gm: GraphModule
    calls: list[Call]
    setting: Setting
    outcome: Outcome

    def script(self, fault: Fault) -> str | None:
        return scripts.of_graph(self.gm, self.calls, self.setting, fault, self.outcome)


def _shortest(graph: Captured, setting: Setting, kind: str) -> _Guilty | None:
    steps, passes = graph.steps, -1
    for last, part in [*graph.parts(), (len(steps) - 1, graph.gm)]:
        if outcome := fails(part, graph.calls, setting, kind):
            break
        passes = last
    else:
        return None
    while last - passes > 1:
        middle = (passes + last) // 2
        if shorter := fails(graph.up_to(steps[middle]), graph.calls, setting, kind):
            last, outcome = middle, shorter
        else:
            passes = middle
    return _Guilty(steps[last], graph.up_to(steps[last]), outcome)


def _mislaid_result(graph: Captured, node: Node, setting: Setting) -> Layout | None:
    """Returns the layout that the node's result has in compiled code, if that is not eager's."""
    head = graph.up_to(node, read=False)
    outcome = fails(head, graph.calls, setting, "strides")
    last = f"output[{len(head.graph.output_node().args[0]) - 1}]"
    return (
        next((f.compiled for f in outcome.differences if f.argument == last), None)
        if outcome
        else None
    )


def _describe(fault: Fault, graph: Captured, found: _Guilty, setting: Setting) -> Node:
    """Fills in the fault, and returns the guilty node: the one found, or an earlier one."""
    node, head, outcome = found
    calls = graph.calls[: outcome.calls_made]
    with setting.applied():
        steps = evidence.EagerSteps(head, calls[-1])

    def point_at(guilty: Node, argument: str) -> None:
        op = steps.op_of(guilty)
        single = op is not None and guilty.op != "call_module"
        fault.op = str(op) if single else name_of(guilty)
        fault.source, fault.argument = source_of(guilty), argument
        fault.eager, fault.traced = steps.layouts.get(guilty.name) or (None, None)

    for ancestor in ancestry(node):
        if wrong := steps.wrong_fakes.get(ancestor.name):
            point_at(ancestor, wrong.argument or "result")
            fault.op, fault.eager, fault.traced = wrong.op, wrong.eager, wrong.traced
            fault.owner, fault.fix = wrong.owner, wrong.fix
            fault.message += f"; before that, {wrong.message}"
            return ancestor
    first = next(f for f in outcome.differences if f.kind == fault.kind or f.kind not in OF_RESULTS)
    point_at(node, "result")
    fault.compiled = first.compiled
    op, eager = steps.ops.get(node.name) or (node.target, {})
    if first.kind in OF_RESULTS:
        return node
    if first.kind == "gradient":
        fault.message += "; it goes wrong in the backward of this op"
    real = fault.eager and evidence.from_assertion(outcome.error, fault.eager)
    if real and isinstance(op, torch._ops.OpOverload):
        fault.compiled = real
        return node
    operands = {
        n.name: steps.layouts[n.name] for n in node.all_input_nodes if n.name in steps.layouts
    }
    eager = eager or {name: layouts.eager for name, layouts in operands.items()}
    compiled = evidence.compiled_arguments(head, calls, setting, op, eager)
    for name, got in compiled.items():
        want = eager.get(name)
        if want and not (want.agrees_with(got) and want.offset == got.offset):
            fault.argument, fault.eager, fault.compiled = name, want, got
            fault.traced = next((n.traced for n in operands.values() if n.eager == want), None)
            if is_custom(op) and _tolerates_other_strides(op):
                fault.owner = YOUR_KERNEL
                fault.fix = (
                    "its tag lets Inductor change the layout: remove the tag, or honour strides"
                )
            return node
    fault.compiled = _mislaid_result(graph, node, setting)
    return node


def _tolerates_other_strides(op: Any) -> bool:
    tag = torch._library.utils.get_layout_constraint_tag(op)
    return tag != torch.Tag.needs_exact_strides


def _wrong_operand(
    graph: Captured, node: Node, setting: Setting, outcome: Outcome
) -> _Guilty | None:
    """Returns the first op before the node whose own values are wrong, if there is one.

    The kernel that reads the end of a cut graph can make other code of it, such as scalar code.
    """
    found, steps = None, set(graph.steps)
    operands = [each for each in node.all_input_nodes if each in steps]
    while operands and outcome.differences[0].kind == "values":
        head = graph.up_to(operand := operands.pop(), read=False)
        wrong = fails(head, graph.calls, setting, "values")
        last = f"output[{len(head.graph.output_node().args[0]) - 1}]"
        if wrong and any((f.kind, f.argument) == ("values", last) for f in wrong.differences):
            found = _Guilty(operand, head, wrong)
            operands = [each for each in operand.all_input_nodes if each in steps]
    return found


def _guilty_part(graph: Captured, setting: Setting, kind: str) -> _Guilty | None:
    if kind in OF_RESULTS:
        if (outcome := fails(graph.gm, graph.calls, setting, kind)) is None:
            return None
        name = next(f.argument for f in outcome.differences if f.kind == kind)
        node = returned(graph.gm, name)
        return _Guilty(node or graph.steps[-1], graph.gm, outcome)
    if (found := _shortest(graph, setting, kind)) is None:
        return None
    node, short, outcome = found
    if earlier := _wrong_operand(graph, node, setting, outcome):
        return earlier
    again = fails(short, graph.calls, setting, kind) if node is graph.steps[-1] else outcome
    return _Guilty(node, short, again) if again else _Guilty(node, graph.gm, outcome)


def _cut_down(node: Node, repro: _Repro) -> _Repro:
    """Returns the fewest of the node's nearest ancestors that show the fault, with their inputs.

    They are compiled without the patches, if it shows so too.
    """
    head, calls, setting, outcome = repro
    kind = outcome.differences[0].kind
    with discarding_errors("cutting a repro down"), suppress(OutOfTime):
        for part, given in on_its_own(head, node.name, calls):
            shown = fails(part, given, setting, kind)
            if shown and shown.differences[0].kind == kind:
                head, calls, outcome = part, given, shown
                break
        stock = dataclasses.replace(setting, patches=frozenset())
        if setting.patches and setting.alone and (shown := fails(head, calls, stock, kind)):
            setting, outcome = stock, shown
    return _Repro(head, calls, setting, outcome)


class Blamed(NamedTuple):
    fault: Fault
    called: str  # what the graph calls there, as `name_of` has it


def blame_graph(fault: Fault, graph: Captured, setting: Setting) -> Iterator[Blamed]:
    """If this graph shows the fault, yields it with its op, and again with cure and repro."""
    variants = dict.fromkeys([graph_without_dropout(graph.gm), graph.gm]) if graph.steps else {}
    with torch.set_grad_enabled(graph.grad):
        for gm in variants:
            graph = dataclasses.replace(graph, gm=gm)
            if found := _guilty_part(graph, setting, fault.kind):
                break
        else:
            return
        blamed = Blamed(fault, origin_of(_describe(fault, graph, found, setting)))
        repro = _Repro(found.head, graph.calls[: found.outcome.calls_made], setting, found.outcome)
        fault.repro = repro.script(fault)
    yield blamed
    with torch.set_grad_enabled(graph.grad):
        fault.repro = _cut_down(found.node, repro).script(fault)
        with suppress(OutOfTime):
            add_cure(fault, repro.gm, repro.calls, setting)
    yield blamed


def blame(fn: Callable[..., Any], calls: list[Call], setting: Setting, outcome: Outcome) -> Fault:
    """Returns the first difference of the outcome, traced to its cause."""
    fault, calls = outcome.differences[0], calls[: outcome.calls_made]
    with torch.set_grad_enabled(torch.is_grad_enabled() and not setting.export):
        jit = dataclasses.replace(setting, export=False)
        graphs = capture(fn, calls, jit)
        # A fault of AOTInductor mostly shows under torch.compile too, which is quicker to bisect.
        for attempt in [jit, setting] if setting.export else [setting]:
            if any(list(blame_graph(fault, graph, attempt)) for graph in graphs):
                return fault
        with setting.applied():
            wrong = Program(fn, calls[-1], builtins_too=True).watch.wrong_fakes
        if wrong:  # so the trace had left eager before it failed
            message = f"{fault.message}; before that, {wrong[0].message}"
            fault = dataclasses.replace(wrong[0], kind=fault.kind, message=message)
        else:
            fault.source = lines.in_text(str(outcome.error)) or source.of_function(fn)
        add_cure(fault, fn, calls, setting)
    return fault
