"""Inputs that share memory, in other ways from call to call, and writes that leave an input."""

import itertools
import random

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from strideguard.base import overlap
from strideguard.base.overlap import Window, meet, meeting
from strideguard.patches._infra.probes import sense
from tests.support import as_eager, line_of

BACKENDS = ["aot_eager", "inductor"]


def agree(fn, makers, backend="aot_eager", device="cpu", grad=False, **options):
    """Each maker cuts one call's arguments from a pool. Returns the number of compiles."""
    torch._dynamo.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(fn, backend=counter, fullgraph=True, **options)
    for make in makers:
        seen = []
        for run in (fn, compiled):
            leaf = torch.arange(48.0, device=device).sin().requires_grad_(grad)
            pool = leaf * 1
            result = run(*make(pool))
            grads = torch.autograd.grad(result.sum() + pool.sum(), leaf) if grad else ()
            seen.append([result, pool, *grads])
        torch.testing.assert_close(seen[1], seen[0])
    return counter.frame_count


def update_then_read(target, source):
    before = (source + 1).sin().sum()
    target.mul_(2).add_(1)
    return source.sum() * target + before


def apart(pool):
    return pool[:6].clone(), pool[3:9].clone()


KINDS = {
    "detached": lambda pool, n: (pool[:6], pool[n : n + 6].detach()),
    "data": lambda pool, n: (pool.data[:6], pool.data[n : n + 6]),
    "no_base": lambda pool, n: (pool[:6].detach(), pool[n : n + 6].detach()),
    "complex": lambda pool, n: tuple(
        torch.view_as_real(pool.view(torch.complex64)).flatten().unfold(0, 6, n)[:2]
    ),
    "strided": lambda pool, n: (pool[:12:2], pool.data[n : n + 18 : 3]),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_a_later_overlap_of_any_kind_at_any_offset(kind, dynamic, device):
    makers = [lambda pool, n=n: KINDS[kind](pool, n) for n in (3, 2, 4, 20, 5, 2)]
    count = agree(update_then_read, [apart, *makers, apart], device=device, dynamic=dynamic)
    assert count <= 5


@pytest.mark.short
@pytest.mark.parametrize("dynamic", [False, True])
def test_in_inference_mode(dynamic, device):
    makers = [lambda pool, n=n: (pool[2:8], pool[n : n + 6]) for n in range(3, 14)]
    with torch.inference_mode():
        assert agree(update_then_read, makers, "inductor", device, dynamic=dynamic) <= 3


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_dtypes_in_one_pool(backend, device):
    def fn(floats, words):
        floats.add_(1)
        return words.float() / 2**14

    makers = [lambda pool, n=n: (pool[:6], pool.view(torch.int16)[n : n + 6]) for n in (40, 3, 8)]
    assert agree(fn, makers, backend, device) == 2


def test_interleaved_pages_of_two_dtypes_stay_one_graph():
    def fn(floats, words):
        return floats.add_(1).sum() + words.zero_().sum()

    graphs = []
    backend = aot_autograd(fw_compiler=lambda gm, _: graphs.append(gm) or gm)
    pages = torch.ones(4, 8)
    torch.compile(fn, backend=backend)(pages[:, :4], pages[:, 4:].view(torch.int16))
    assert len(graphs) == 1 and pages.tolist() == [[2] * 4 + [0] * 4] * 4


@pytest.mark.short
@pytest.mark.parametrize("backend", BACKENDS)
def test_views_that_need_grad(backend, device):
    makers = [lambda pool, n=n: (pool[:6], pool[n : n + 6]) for n in (6, 3, 1, 0)]
    assert agree(update_then_read, makers, backend, device, grad=True) == 1


def test_the_result_depends_on_the_updated_view_as_in_eager():
    pool = torch.arange(8.0, requires_grad=True) * 1
    target, source = pool[:4], pool[4:]
    result = torch.compile(lambda a, b: a.add_(1) * b.sum(), backend="aot_eager")(target, source)
    assert torch.autograd.grad(result.sum(), target)[0].tolist() == [22] * 4


def test_an_update_through_data_does_not_reach_what_was_saved(device):
    def fn(stats, x):
        y = (x + 1).sin()
        stats.mul_(0.5)
        return y + x

    makers = [
        lambda pool: (pool[:6].detach().clone(), pool[:6]),
        lambda pool: (pool.data[:6], pool[:6]),
    ]
    agree(fn, makers, "inductor", device, grad=True)


def test_parts_share_sizes_modes_and_intermediates(device):
    def fn(target, source):
        kept = source[source > 0]
        total = source * 2
        half = total[:3]
        with torch.no_grad():
            target[1:].add_(1)
            half.mul_(source[:3])
        target[0] = 5
        return total + kept.sum() + target.view(2, -1).t().flatten() * len(source)

    makers = [lambda pool, n=n: (pool[:n], pool.data[2 : n + 2]) for n in (6, 8, 10)]
    agree(fn, makers, "inductor", device)


def test_ever_other_pairs_cost_a_bounded_number_of_graphs_and_none_of_the_limit():
    def fn(*rows):
        for row, other in itertools.pairwise(rows):
            row.add_(other.sum())
        return rows[0] + rows[-1]

    def tied(pool, pair):
        rows = [row.detach() for row in pool.view(8, 6)[:5]]
        rows[pair[0]] = rows[pair[1]].detach()
        return rows

    makers = [
        lambda pool, p=p: tied(pool, p) for p in [(0, 0), *itertools.combinations(range(5), 2)]
    ]
    with torch._dynamo.config.patch(recompile_limit=2):
        assert agree(fn, makers) <= 4


def test_a_parameter_that_is_only_read_may_be_the_one_that_is_passed():
    layer = torch.nn.Linear(4, 1, bias=False).requires_grad_(False)
    layer.weight.fill_(1)
    compiled = torch.compile(lambda x: layer(x.add_(1)), backend="aot_eager")
    assert compiled(torch.ones(1, 4)).item() == 8
    assert compiled(layer.weight.data).item() == 16


def test_buffers_that_are_tied_later():
    model = torch.nn.Module()
    model.register_buffer("a", torch.ones(3))
    model.register_buffer("b", torch.ones(3))
    compiled = torch.compile(lambda: model.a.add_(1) * model.b, backend="aot_eager")
    assert compiled().tolist() == [2] * 3
    model.b.data = model.a.data
    assert compiled().tolist() == [9] * 3


def test_a_parameter_that_the_frame_makes_is_not_guarded():
    def fn(x):
        weight = torch.nn.Parameter(x.sin().view(-1))
        with torch.no_grad():
            weight.mul_(2)
        return weight, x + 1

    x = torch.randn(2, 3)
    with torch._dynamo.config.patch(graph_break_on_nn_param_ctor=False):
        result = torch.compile(fn, backend="aot_eager")(x)
    torch.testing.assert_close(result, fn(x))


def test_the_pairs_that_meet_are_those_of_a_full_search():
    chance = random.Random(0)
    for _ in range(300):
        strides = chance.choice([(12, 1), (12, 2), (1, 6), (24, 12)])
        windows = [
            Window(chance.randrange(60), (chance.randrange(4), chance.randrange(1, 4)), strides)
            for _ in range(6)
        ]
        pairs = itertools.combinations(range(6), 2)
        want = {(a, b) for a, b in pairs if meet(windows[a], windows[b])}
        assert {tuple(sorted(pair)) for pair in meeting(windows)} == want


@pytest.mark.parametrize("rows", [1, 10])
def test_columns_and_tiles_are_told_apart_without_trying_pairs(rows, monkeypatch):
    monkeypatch.setattr(overlap, "meet", lambda a, b: pytest.fail("a pair was tried"))
    starts = (row * 4000 + column * 2 for row in range(rows) for column in range(500))
    assert not list(meeting([Window(start, (4, 2), (1000, 1)) for start in starts]))


def gaps_then_update(x):
    x.as_strided((4,), (2,), 1).fill_(7)
    return x.add_(1) + 1


def beyond_then_update(x):
    x[1:].as_strided((8,), (1,)).mul_(2)
    return x.add_(1) + 1


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("fn", [gaps_then_update, beyond_then_update])
def test_a_write_outside_an_input_reaches_the_caller(fn, grad, backend, device):
    makers = [lambda pool, n=n: (pool[n : n + 12 : 2],) for n in (0, 4, 8, 2)]
    assert agree(fn, makers, backend, device, grad) <= 2


def test_a_window_that_fits_the_first_size_only():
    def fn(x):
        return x.as_strided((8,), (1,)).mul_(2) + 1

    agree(fn, [lambda pool, n=n: (pool[:n],) for n in (10, 12, 5)], dynamic=True)


def test_a_window_sees_the_update_of_the_input_next_to_its_own(device):
    def fn(left, right):
        right.add_(1)
        return left.as_strided((10,), (1,)) * 2

    makers = [lambda pool: (pool[:6], pool[6:12].clone()), lambda pool: (pool[:6], pool[6:12])]
    agree(fn, makers, "inductor", device)


def test_export_refuses_a_write_outside_an_input_and_names_the_line():
    class Model(torch.nn.Module):
        def forward(self, x):
            x.as_strided((8,), (1,)).mul_(2)
            return x + 1

    with pytest.raises(RuntimeError, match="Pass the whole buffer") as error:
        torch.export.export(Model(), (torch.ones(12)[:6],)).run_decompositions()
    assert line_of(Model.forward, "as_strided") in str(error.value)


def test_detached_inputs_of_which_the_first_starts_a_larger_storage(device):
    pool = torch.randn(20, device=device)
    as_eager(lambda a, b: a.mul_(2).sum() + b.add_(1), (pool[:6].detach(), pool[2:8].detach()))


def window(x):
    return x.as_strided((2, 2), (3, 1)) * 2


REGION = torch.compiler.nested_compile_region(window)
LOOKS_AT_LAYOUT = {
    "region": lambda x: REGION(x),
    "checkpoint": lambda x: checkpoint(window, x, use_reentrant=False),
    "copy": lambda x: torch.as_strided_copy(x, (2, 2), (3, 1)),
    "op": lambda x: sense(x),
    "region_on_a_scatter": lambda x: REGION(x.select_scatter(x[0] * 2, 0, 1)),
    "op_on_a_scatter": lambda x: sense(x.select_scatter(x[0] * 2, 0, 1)),
}


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@pytest.mark.parametrize("name", LOOKS_AT_LAYOUT)
def test_an_overlapping_input_with_a_gradient_is_seen_as_it_lies(name, backend, device):
    look = LOOKS_AT_LAYOUT[name]

    def fn(written, read):
        written.mul_(2)
        return look(read) + 1

    def observe(run, start):
        leaf = torch.arange(40.0, device=device).requires_grad_()
        pool = leaf * 1
        result = run(pool[:12], pool[start : start + 24].view(4, 6)[:, ::2])
        return result, pool, torch.autograd.grad(result.sum(), leaf)

    torch._dynamo.reset()
    compiled = torch.compile(fn, backend=backend)
    for start in (4, 6):
        torch.testing.assert_close(observe(compiled, start), observe(fn, start))
