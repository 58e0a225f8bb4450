"""Control flow takes any layouts, and the patches reach into every kind of subgraph."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops.scan import scan
from torch.utils.checkpoint import checkpoint

import strideguard
from strideguard.patches import torch_version
from strideguard.patches._infra.demo import masks, ops, rand
from strideguard.search import control
from strideguard.tensors.derived import derive
from tests.support import as_eager, line_of

BRANCHES = {
    "logsigmoid": (F.logsigmoid, torch.sigmoid),
    "power": (lambda y: y.exp(), lambda y: 2**y),
    "norm": (lambda y: F.batch_norm(y, None, None, training=True), torch.clone),
    "update": (lambda y: y.sin().cumsum_(0), lambda y: y.cumsum(0)),
    "slice": (lambda y: torch.cat([y, y.cos()], 1)[:, 1::2], torch.sin),
}
BACKENDS = ["eager", "aot_eager", "inductor"]


def agree(got, want, x):
    torch.testing.assert_close(got, want)
    if x.requires_grad:
        seed = torch.randn_like(want)
        torch.testing.assert_close(*(torch.autograd.grad(y, x, seed.clone()) for y in (got, want)))


def run(fn, backend):
    torch._dynamo.reset()
    return fn if backend == "eager" else torch.compile(fn, backend=backend, fullgraph=True)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", BRANCHES)
def test_branches_may_return_different_layouts(name, backend, device):
    first, second = BRANCHES[name]

    def fn(flag, x):
        return torch.cond(flag, lambda y: first(y), lambda y: second(y), (x,)).flatten() * 2

    x, compiled = rand(device, 2, 3, 4, 5, last=True, grad=True), run(fn, backend)
    for flag, branch in ((True, first), (False, second)):
        agree(compiled(torch.tensor(flag, device=device), x), branch(x).flatten() * 2, x)


@pytest.mark.parametrize("backend", BACKENDS[1:])
def test_branches_of_an_unbacked_size(backend, device):
    def fn(flag, x, keep):
        return torch.cond(flag, F.logsigmoid, lambda y: y.sin(), (x[keep].t(),)).sum(1)

    x, compiled = rand(device, 8, 4), run(fn, backend)
    for flag, keep in zip((True, False), masks(device, 8, 3, 5), strict=True):
        want = (F.logsigmoid if flag else torch.sin)(x[keep].t()).sum(1)
        torch.testing.assert_close(compiled(torch.tensor(flag, device=device), x, keep), want)


def test_branches_that_differ_in_more_than_layout_are_still_refused():
    with pytest.raises(Exception, match="expected same dtype"):
        torch.cond(torch.tensor(True), lambda y: y.sin(), lambda y: y.double(), (torch.ones(2, 3),))


def while_loop(step, x, count):
    start = torch.zeros((), dtype=torch.long, device=x.device)
    return torch.while_loop(lambda n, y: n < count, lambda n, y: (n + 1, step(y)), (start, x))[1]


def scanned(step, x, count):
    return scan(lambda y, n: (step(y), n.clone()), x, x.new_zeros(count, 1))[0]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("loop", [while_loop, scanned])
@pytest.mark.parametrize("layout", [pytest.param("permuted", marks=pytest.mark.long), "stepped"])
def test_a_body_may_change_the_layout_of_its_carry(layout, loop, backend, grad, device):
    def step(y):
        return F.logsigmoid(y.t().reshape(-1).view(4, 6).t())

    x = derive(rand(device, 6, 4), layout).requires_grad_(grad)
    agree(run(lambda x: loop(step, x, 2).flatten(), backend)(x), step(step(x)).flatten(), x)


def test_the_gradient_of_a_loop_over_a_channels_last_carry(device):
    x = rand(device, 2, 4, 3, 2, last=True, grad=True)
    agree(run(lambda x: while_loop(torch.sin, x, 2) * 2, "inductor")(x), x.sin().sin() * 2, x)


def test_a_loop_that_never_runs_returns_its_first_value(device):
    x = rand(device, 6, 4).t()
    compiled = run(lambda x: while_loop(F.logsigmoid, x, 0) + 1, "inductor")
    torch.testing.assert_close(compiled(x), x + 1)


def test_control_flow_that_agrees_is_exported_as_on_stock():
    class Model(torch.nn.Module):
        def forward(self, flag, x):
            y = torch.cond(flag, lambda t: t.sin(), lambda t: t.cos(), (x,))
            return while_loop(torch.tanh, y, 2), scanned(torch.tanh, y, 2)

    def graphs():
        gm = torch.export.export(Model(), args).run_decompositions().graph_module
        return [[node.target for node in each.graph.nodes] for each in gm.modules()]

    args = torch.tensor(True), rand("cpu", 6, 4).t()
    patched = graphs()
    with strideguard.disabled():
        assert graphs() == patched


SUBGRAPHS = {
    "cond": lambda body, x: torch.cond(x.abs().sum() > 0, body, lambda y: y.cos(), (x,)),
    "while_loop": lambda body, x: while_loop(body, x, 1),
    "scan": lambda body, x: scanned(body, x, 1),
    "checkpoint": lambda body, x: checkpoint(body, x, use_reentrant=False),
    "nested_compile_region": lambda body, x: body(x),
}


@pytest.mark.parametrize("kind", SUBGRAPHS)
def test_the_patches_act_inside_a_subgraph_and_say_so(kind, device):
    sense = ops().sense

    def body(x):
        window = (x + 1)[:, 2:].as_strided((2, 2), (6, 1)).sum()
        bits = x.t().contiguous().view(torch.int16).float().mean() / 9999
        return x + window + bits + sense(F.logsigmoid(x.t())).sum() + sense((x * 2)[1:]).sum()

    inner = torch.compiler.nested_compile_region(body) if "region" in kind else body

    def fn(x):
        return SUBGRAPHS[kind](inner, x)

    x = rand(device, 4, 6)
    torch.testing.assert_close(run(fn, "inductor")(x), body(x))
    acted = {action.patch for action in strideguard.explain(fn, (x,)).actions}
    assert {"view.as_strided", "view.dtype", "aten.rules", "ops.offsets"} <= acted


def either(flag, first, second, x):
    if torch.compiler.is_compiling():
        return torch.cond(flag, first, second, (x,))
    return first(x) if flag else second(x)


def written_flat(x, flag):
    y = either(flag, lambda t: t.sin(), lambda t: t.contiguous().cos(), x)
    y.reshape(-1)[:3] = 0
    return y + 0


def windowed(x, flag):
    y = either(flag, lambda t: t.sin(), lambda t: t.contiguous().cos(), x)
    return (y * 2).as_strided((5,), (1,)) + 1


def carried_then_windowed(x, flag):
    if not torch.compiler.is_compiling():
        return x.contiguous().sin().sin().as_strided((5,), (1,)) * 2
    start = torch.zeros((), dtype=torch.long, device=x.device)
    _, y = torch.while_loop(
        lambda n, t: n < 2, lambda n, t: (n + 1, t.contiguous().sin()), (start, x)
    )
    return y.as_strided((5,), (1,)) * 2


@pytest.mark.parametrize(
    ("fn", "text"),
    [(written_flat, "reshape"), (windowed, "as_strided"), (carried_then_windowed, "y.as_strided")],
)
def test_what_can_tell_several_layouts_apart_breaks_the_graph_or_names_its_line(fn, text, device):
    calls = [(rand(device, 6, 4).t(), torch.tensor(flag, device=device)) for flag in (True, False)]
    message = f"{re.escape(line_of(fn, text))}.*contiguous"
    with pytest.raises(torch._dynamo.exc.Unsupported, match=message):
        as_eager(fn, *calls)
    as_eager(fn, *calls, fullgraph=False)

    class Model(torch.nn.Module):
        def forward(self, x, flag):
            return fn(x, flag)

    with pytest.raises(RuntimeError, match=message):
        torch.export.export(Model(), calls[0], strict=True)
    # Without Dynamo, torch keeps only the lines of `forward` methods.
    if torch_version() >= (2, 12):  # before, it cannot export these lambdas so
        with pytest.raises(RuntimeError, match=re.escape(line_of(Model.forward, "fn("))):
            torch.export.export(Model(), calls[0], strict=False)


def test_branches_may_differ_in_an_inner_size(device):
    def fn(x, flag):
        return either(flag, lambda t: t.repeat(1, 2, 1).sin(), lambda t: t.cos(), x) + 1

    as_eager(fn, *[(rand(device, 2, 3, 4), torch.tensor(f, device=device)) for f in (True, False)])


@pytest.mark.parametrize("view", [lambda x: x.t(), lambda x: x[:, 1::2]], ids=["turned", "gaps"])
def test_a_branch_sees_its_operands_layout_though_the_other_asks_if_it_is_empty(view, device):
    sense = ops().sense

    def fn(x, keep, flag):
        return control.branch(flag, lambda t: sense(t), lambda t: t.roll(1, 0), view(x[keep]))

    x, flag = rand(device, 8, 6), torch.tensor(True, device=device)
    as_eager(fn, *[(x, keep, flag) for keep in masks(device, 8, 4, 7)], backend="aot_eager")


def _if_any(keep, reduce, rows):
    return control.branch(keep.any(), reduce, lambda t: t.new_zeros(6), rows)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "reduce",
    [lambda t: t.amax(0), lambda t: t.max(0).values + t.argmin(0) + t.min() + t[-1]],
    ids=["amax", "several"],
)
def test_an_empty_input_is_not_refused_by_a_branch_that_is_not_taken(reduce, grad, device):
    def fn(x, keep):
        return _if_any(keep, reduce, x[keep]) + x.sum(0)

    x = rand(device, 8, 6, grad=grad)
    as_eager(fn, *[(x, keep) for keep in masks(device, 8, 5, 0)])


def test_nor_in_a_strict_export():
    class Model(torch.nn.Module):
        def forward(self, x, keep):
            return _if_any(keep, lambda t: t.amax(0), x[keep])

    x, (some, none) = rand("cpu", 8, 6), masks("cpu", 8, 5, 0)
    exported = torch.export.export(Model(), (x, some), strict=True).run_decompositions().module()
    for keep in (some, none):
        torch.testing.assert_close(exported(x, keep), Model()(x, keep))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, keep: _if_any(~keep, lambda t: t.amax(0), x[keep]),
        lambda x, keep: _if_any(keep, lambda t: t.amax(0), rows := x[keep]) + rows.amin(0),
    ],
    ids=["taken", "after the branch"],
)
def test_an_empty_input_is_refused_where_eager_refuses_it(fn):
    x, (some, none) = rand("cpu", 8, 6), masks("cpu", 8, 5, 0)
    compiled = run(fn, "inductor")
    torch.testing.assert_close(compiled(x, some), fn(x, some))
    with pytest.raises(RuntimeError, match=r"dimension 0 is empty|u\d+ >= 1"):
        compiled(x, none)


def test_a_program_that_needs_what_a_branch_asserts_still_has_it(device):
    def fn(x, keep):
        rows = x[keep]
        top = _if_any(keep, lambda t: t.amax(0) + t.median(0).values, rows)
        return top + 1 if rows.size(0) > 0 else top

    as_eager(fn, *[(rand(device, 8, 6), keep) for keep in masks(device, 8, 5, 1)])
