"""Shared memory, and the order of reads and writes."""

import itertools
import random

import pytest
import torch
from torch import nn
from torch._inductor.utils import fresh_cache

import strideguard
from strideguard.base.overlap import Window, lies_within, meet
from strideguard.patches._infra.demo import ops, rand
from tests.support import as_eager, code_of, keeps_its_code, same


def rows(x):
    return torch.arange(len(x), device=x.device).flip(0)


def rotate_(target, source):
    return torch.ops.strideguard_demo.rotate_(target, source)


def shift(x, y):
    x[2:] = x[:-2].clone()


def transpose(x, y):
    x.copy_(x.t().clone())


def write_then_mirror(x, y):
    x[rows(x)[:2]] = y[:2]
    x.sub_(x.flip(0))


def foreach_mirror(x, y):
    torch._foreach_add_([x], [x.flip(0)])


def foreach_crossed(x, y):
    first, second = torch._foreach_add([x, y], [y, x * 2])
    torch._foreach_copy_([x, y], [first, second])


def permute_rows(x, y):
    x[rows(x)] = x.clone()


def snapshot(x, y):
    rotate_(x, x.clone())


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def backup(x, y):
    x[0:, :] = y[0:, :]
    y.mul_(3)


def scatter_then_clear(x, y):
    merged = x.index_put((rows(x)[:2],), y[:2])
    x.zero_()
    return merged


def copy_then_clamp(x, y):
    x.index_fill_(0, rows(x)[:1], 1.0)
    kept = x.clone()
    x.clamp_(0, 0.2)
    return kept


def op_on_a_scatter_that_is_copied_back(x, y):
    new = torch.diagonal_scatter(x, y[0])
    rotate_(new, y)
    x.copy_(new)
    return new


def two_copies(x, y):
    z = (x @ y).clone()
    return z, z.clone(), z[1]


def rejoined(x, y):
    z = x @ y
    return z, torch.cat(z.split(2))


def plus_zeros(x, y):
    return x + torch.zeros_like(x)


def copy_of_a_row(x, y):
    return ops().sense((x @ y)[2].clone())


def scatter_after_a_copy_of_itself(x, y):
    x.copy_(x.clone())
    return x.index_add(0, rows(x), y)


def scatter_before_a_transpose(x, y):
    result = x.index_add(0, rows(x), y)
    x.copy_(x.t().clone())
    return result


def scatter_on_a_slice(x, y):
    return x.sin()[:, ::2].index_put((rows(x),), y[:, :3])


def two_scatters_on_a_slice(x, y):
    return x.sin()[:, ::2].index_put((rows(x),), y[:, :3]).index_put((rows(x)[:2],), y[:2, 3:])


def window_on_a_scatter_on_a_slice(x, y):
    return x.sin()[1:, ::2].index_put((rows(x)[1:3],), y[:2, :3]).as_strided((2, 2), (4, 1)) + 1


def scatter_on_a_slice_for_an_op(x, y):
    return ops().sense(x.sin()[1:, ::2].index_put((rows(x)[1:3],), y[:2, :3]))


def slice_scatter_on_a_slice(x, y):
    return (x @ y)[:, ::2].slice_scatter(y[:2, :3], 0, 1, 3)


def shuffle_that_moves_nothing(x, y):
    return nn.functional.channel_shuffle(x.view(2, 2, 3, 3), 2)[1:]


def fill_through_expand(x, y):
    x[0].expand(3, -1).fill_(7.0)


def one_row_of_an_expand(x, y):
    x.expand(2, -1, -1)[1].mul_(float("inf"))


def masked_fill_through_expand(x, y):
    x[0].expand(6, -1).masked_fill_(y > 0.5, 3.0)


def expand_of_complex_parts(x, y):
    torch.view_as_real(x.view(torch.complex64)).expand(2, -1, -1, -1)[1].mul_(3)


def bits_of_an_expand(x, y):
    x[0].expand(3, -1).view(torch.int32)[:, 1:].zero_()


def scatter_on_a_broadcast(x, y):
    return x[:1].sin().expand(6, 6).index_put((rows(x)[:2],), y[:2])


def data_of_another_layout(x, y):
    before = x.sin()
    x.data = y.t()
    return before + x


@pytest.mark.parametrize(
    "fn",
    [
        *(shift, transpose, write_then_mirror, foreach_mirror, foreach_crossed, permute_rows),
        *(snapshot, swap, backup, scatter_then_clear, copy_then_clamp),
        *(op_on_a_scatter_that_is_copied_back, two_copies, rejoined, plus_zeros, copy_of_a_row),
        *(fill_through_expand, one_row_of_an_expand, masked_fill_through_expand),
        *(expand_of_complex_parts, bits_of_an_expand),
        *(scatter_on_a_broadcast, data_of_another_layout),
        *(scatter_on_a_slice, scatter_on_a_slice_for_an_op, slice_scatter_on_a_slice),
        *(two_scatters_on_a_slice, window_on_a_scatter_on_a_slice),
        *(scatter_after_a_copy_of_itself, scatter_before_a_transpose, shuffle_that_moves_nothing),
    ],
)
def test_values_and_shared_memory_are_eagers(fn, device):
    ops()
    same(fn, (rand(device, 6, 6), rand(device, 6, 6)))


def test_a_shift_is_right_at_every_size(device):
    same(shift, *[(rand(device, n, 3), rand(device, 2)) for n in (5, 8)], sizes="dynamic")


def test_backward_gets_the_value_that_an_input_had_before_its_update(device):
    def fn(x, w):
        y = x.clone() * w
        x.mul_(2)
        return y

    same(fn, (rand(device, 5, grad=True) + 0, rand(device, 5, grad=True)))


@pytest.mark.long
def test_repeated_regions_keep_their_operands_in_backward(device):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.mix = nn.LayerNorm(8), nn.Linear(8, 8)
            self.local = nn.Conv1d(8, 8, 3, padding=1, groups=8)

        @torch.compiler.nested_compile_region
        def forward(self, x):
            x = x + self.mix(self.norm(x))
            return self.local(x.mT).sigmoid().mT * x + x

    model = nn.Sequential(nn.Linear(8, 8), Block(), Block(), Block()).to(device)
    same(model, (rand(device, 2, 6, 8, grad=True),))


def test_a_write_through_a_broadcast_of_an_input_that_overlaps_another(device):
    def fn(whole, part):
        part.expand(2, -1, -1).fill_(2)
        return whole + 1

    whole = rand(device, 8, 6)
    same(fn, (whole, whole[2:6]))


def bump_and_multiply(a, b):
    return a.add_(5) * b


@pytest.mark.short
@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_overlap_may_change_at_every_call_and_compiles_do_not_grow(backend, device):
    torch._dynamo.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend(backend)
    compiled = torch.compile(bump_and_multiply, backend=counter, fullgraph=True)
    for start in (8, 2, 3, 12, 4, 5, 2, 9, 3):
        pools = [torch.arange(20.0, device=device) for _ in range(2)]
        want = bump_and_multiply(pools[0][:6], pools[0][start : start + 6])
        assert torch.equal(compiled(pools[1][:6], pools[1][start : start + 6]), want)
        assert torch.equal(*pools)
    assert counter.frame_count <= 3


def test_inputs_that_interleave_without_overlap_need_no_other_graph(device):
    torch._dynamo.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(bump_and_multiply, backend=counter)
    first, second = rand(device, 4, 2, 3, 2), rand(device, 4, 2, 3, 2)
    compiled(first[:, 0], second[:, 1])
    compiled(first[:, 0], first[:, 1])
    assert counter.frame_count == 1


def test_the_disk_cache_keeps_overlapping_inputs_apart():
    with fresh_cache():
        for other in (torch.arange(9.0), None):
            torch._dynamo.reset()
            pool = torch.arange(9.0)
            result = torch.compile(bump_and_multiply)(
                pool[:6], (pool if other is None else other)[3:]
            )
    assert result.tolist() == [40, 54, 70, 48, 63, 80]


def test_a_state_that_is_fed_back_is_noticed():
    class Accumulator(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("state", torch.arange(8.0))

        def forward(self, x):
            self.state.add_(1)
            return x * 2

    model = Accumulator()
    compiled = torch.compile(model, backend="aot_eager")
    compiled(torch.ones(4))
    assert compiled(model.state[2:6]).tolist() == [8, 10, 12, 14]


def test_windows_meet_exactly_when_they_share_an_element():
    chance = random.Random(0)

    def window():
        rank = chance.randint(1, 3)
        sizes = tuple(chance.randint(1, 4) for _ in range(rank))
        return Window(chance.randint(0, 20), sizes, tuple(chance.randint(-6, 9) for _ in sizes))

    def places(w):
        steps = (range(n) for n in w.sizes)
        return {w.offset + sum(map(int.__mul__, at, w.strides)) for at in itertools.product(*steps)}

    for a, b in ((window(), window()) for _ in range(500)):
        assert meet(a, b) == bool(places(a) & places(b)), (a, b)
    pairs = [(window(), window()) for _ in range(5000)]
    inside = [(a, b) for a, b in pairs if min(b.strides) >= 0 and lies_within(a, b)]
    assert len(inside) > 20 and all(places(a) <= places(b) for a, b in inside)


def cache_step(cache, new):
    cache[:, 3:4] = new[:, :1]
    cache[rows(cache)[:1]] = new[:1]
    return cache, cache.sum(1)


def copy_between_slots(cache, new):
    cache[:, 3] = cache[:, 2].clone()


def optimizer_step(parameter, gradient):
    torch._foreach_add_([gradient], [parameter], alpha=0.1)
    torch._foreach_add_([parameter], [gradient], alpha=-0.01)


def activation(x, weight):
    return x.relu_() @ weight


def result_that_is_also_stored(state, x):
    new = state * 0.9 + x
    state.copy_(new)
    return new


def update_of_gathered_rows(x, y):
    x[rows(x)[:2]] += y[:2]


@pytest.mark.parametrize(
    "fn",
    [
        cache_step,
        copy_between_slots,
        optimizer_step,
        activation,
        update_of_gathered_rows,
        result_that_is_also_stored,
    ],
)
def test_healthy_updates_keep_their_code(fn, device):
    def code(**options):
        (source,) = code_of(fn, (rand(device, 6, 6), rand(device, 6, 6)), **options)
        return source[source.index("async_compile = ") :]

    with torch.no_grad():
        assert code() == code(patches=frozenset())
        assert not strideguard.explain(fn, (rand(device, 6, 6), rand(device, 6, 6))).actions


@pytest.mark.short
def test_in_inference_mode_only_a_function_that_writes_is_guarded():
    torch._dynamo.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")

    def bump(a, b):
        return a.add_(5) * b

    reads, writes = (torch.compile(f, backend=counter) for f in (torch.add, bump))
    with torch.inference_mode():
        pool = torch.arange(9.0)
        for start in range(4):
            reads(pool[:6], pool[start : start + 6])
        assert counter.frame_count == 1
        writes(torch.ones(6), torch.ones(6))
        assert writes(pool[:6], pool[3:]).tolist() == [40, 54, 70, 48, 63, 80]


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@pytest.mark.parametrize("cut", [torch.unbind, lambda x: x.split(2, 1), lambda x: x.chunk(3)[1:]])
def test_pieces_of_an_updated_input_follow_its_later_updates(cut, backend, device):
    def fn(x):
        x.data.mul_(2)
        return cut(x)

    compiled, x = torch.compile(fn, backend=backend, fullgraph=True), rand(device, 3, 4, grad=True)
    pieces = compiled(x)
    x.data.add_(1)
    torch.testing.assert_close(list(pieces), list(cut(x)))
    as_eager(fn, (x,), backend=backend)
    as_eager(lambda x: cut(x.mul_(2)), (x * 2,), backend=backend)


def test_pieces_of_an_input_that_is_not_updated_keep_their_code(device):
    def fn(x, steps):
        steps.add_(1)
        return x.unbind(1)

    args = rand(device, 3, 4, grad=True), rand(device, 2)
    assert not strideguard.explain(fn, args).actions


def test_an_op_that_moves_nothing_is_returned_apart_from_its_argument(device):
    def fn(x):
        y = x.sin()
        return y, torch.nn.functional.channel_shuffle(y, 2)

    same(fn, (rand(device, 4, 2, 3, 5),))


def test_a_scatter_of_a_whole_input_is_a_copy_of_it(device):
    same(lambda x: x.matrix_exp().slice_scatter(x, 1), (rand(device, 4, 4),), sizes="dynamic")


def test_a_scatter_of_some_rows_keeps_its_code(device):
    def fn(x):
        return x.matrix_exp().slice_scatter(x[1:], 0, 1)

    assert keeps_its_code("alias.whole_copy", fn, (rand(device, 4, 4),))
