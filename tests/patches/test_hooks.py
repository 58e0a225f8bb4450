"""One wrapper for each function of torch, rules in the catalogue's order, and one analysis."""

import random

import pytest
import torch

import strideguard
from strideguard.base import edit, record
from strideguard.patches import PATCHES
from strideguard.patches._hooks import (
    codegen,
    copies,
    dynamo,
    fakes,
    functionalize,
    interpreter,
    lowering,
    noops,
    padding,
    passes,
    questions,
    tracing,
)
from strideguard.patches._hooks.lowering import REQUIRE, Requirement, calls_of
from strideguard.patches._infra.demo import rand
from tests.support import allocations, code_of

pytestmark = pytest.mark.short
RULES = [
    *(functionalize.REDISPATCH, functionalize.BEFORE, functionalize.AFTER),
    *(lowering.REQUIRE, codegen.CONFORM, padding.SIZES, noops.KEEP, tracing.TRACED),
    *(passes.JOINT, passes.POST_GRAD, passes.REINPLACE, dynamo.CAPTURED, fakes.FAKE),
    *(interpreter.AROUND, questions.ASKED, questions.UNANSWERED, copies.COPY),
]


def shape():
    def name(wrapper):
        function = getattr(wrapper, "func", wrapper)
        return function.__module__, function.__qualname__

    wrappers = sorted((slot, [*map(name, each)]) for slot, each in edit.wrapped())
    return wrappers, [[patch for patch, _ in rules] for rules in RULES]


def test_each_function_has_one_wrapper_and_rules_run_in_the_catalogues_order():
    strideguard.activate(*PATCHES)
    wrappers, rules = shape()
    assert len(wrappers) > 50 and [slot for slot, each in wrappers if len(each) != 1] == []
    for patches in ([name for name in each if name in PATCHES] for each in rules):
        assert patches == sorted(patches, key=list(PATCHES).index)
    assert {"view.as_strided", "view.dtype", "view.outputs"} < set(rules[3])


@pytest.mark.parametrize("seed", range(3))
def test_activating_in_steps_and_in_any_order_gives_the_same(seed):
    strideguard.activate(*PATCHES)
    at_once = shape()
    strideguard.deactivate()
    assert shape() == ([], [[]] * len(RULES))
    for name in random.Random(seed).sample(list(PATCHES), len(PATCHES)):
        strideguard.activate(name)
    assert shape() == at_once


def lowered_with(*wishes):
    """`sin(x)` has two users. Each wish is one patch's: a user, strides and a strength."""

    def rule_for(op, strides, exact):
        def rule(graph):
            for user in calls_of(graph, op):
                like = torch.empty_strided((4, 6), strides, device="meta")
                yield Requirement(user.args[0], like, "of a test", user, True, exact)

        return rule

    def fn(x):
        y = x.sin()
        return y.cumsum(0).sum() + y.amax(0).sum()

    edits = [edit.Edit(f"test.{n}", n) for n in range(len(wishes))]
    for each, wish in zip(edits, wishes, strict=True):
        each.register(REQUIRE, rule_for(*wish))
        each.apply()
    try:
        with record.listening() as actions:
            (source,) = code_of(fn, (rand("cpu", 4, 6),))
    finally:
        for each in edits:
            each.undo()
    return allocations(source).splitlines(), [(a.patch, a.what.split("; ")[1]) for a in actions]


CUMSUM, AMAX = torch.ops.aten.cumsum.default, torch.ops.aten.amax.default


def test_requirements_that_agree_share_a_buffer_and_exact_ones_that_differ_cost_one_copy():
    buffers, actions = lowered_with((CUMSUM, (1, 4), True), (AMAX, (1, 4), True))
    assert buffers.count("(4, 6), (1, 4)") == 1 and actions == [("test.0", "no copy")]
    buffers, actions = lowered_with((CUMSUM, (1, 4), True), (AMAX, (8, 1), True))
    assert {"(4, 6), (1, 4)", "(4, 6), (8, 1)"} <= set(buffers)
    assert actions == [("test.0", "no copy"), ("test.1", "costs a copy")]


def test_an_exact_requirement_wins_over_an_earlier_one_that_allows_padding():
    _, actions = lowered_with((CUMSUM, (1, 4), False), (AMAX, (8, 1), True))
    assert actions == [("test.1", "no copy"), ("test.0", "costs a copy")]
