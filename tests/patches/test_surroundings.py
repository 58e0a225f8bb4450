"""Windows on an input that is a slice, before and after updates."""

import pytest
import torch

from strideguard.patches._infra.demo import masks, ops, rand
from strideguard.tensors.derived import derive
from tests.support import as_eager, code_of, keeps_its_code, same


def read_after_an_update(x):
    return x.mul_(2).as_strided((2, 3), (7, 1), 5) + 1


def write_after_an_update(x):
    x.copy_(x.cos())
    x.as_strided((2, 3), (7, 1), 5).cumsum_(0)
    return x


def updates_after_the_cut(x):
    window = x.as_strided((2, 3), (7, 1), 4)
    x.mul_(2)
    window.sin_()
    x.permute(1, 0, 2).cumsum_(0)
    return window + 1


def write_through_unfold(x):
    x.mul_(2)[1:].unfold(1, 2, 3).neg_()
    return x + 1


@pytest.mark.parametrize("layout", ["stepped", pytest.param("offset", marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "fn", [read_after_an_update, write_after_an_update, updates_after_the_cut, write_through_unfold]
)
def test_a_window_sees_the_memory_that_it_does_in_eager(fn, layout, device):
    same(fn, *[(derive(rand(device, n, 6, 2), layout),) for n in (4, 5)])


SCATTERS = {
    "diagonal": lambda x: x.diagonal_scatter(x.diagonal().flip(-1)),
    "select": lambda x: x.select_scatter(x[1] * 2, 0, 0),
    "slice of a view": lambda x: x[1:].slice_scatter(x[1:, 2:] * 2, 1, 0, 2),
    "as_strided": lambda x: x.as_strided_scatter(x[:2, :2] * 2, (2, 2), (5, 1)),
    "two": lambda x: SCATTERS["select"](SCATTERS["as_strided"](x)),
}
UPDATES = {
    "none": lambda x: x,
    "all": lambda x: x.mul_(2),
    "column": lambda x: x[:, 0].add_(3),
    "gaps": lambda x: x.as_strided((2, 2), (5, 1)).add_(7),
}


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@pytest.mark.parametrize(
    ("before", "scatter", "after"),
    [
        ("none", "slice of a view", "none"),
        ("all", "slice of a view", "none"),
        ("column", "diagonal", "none"),
        ("none", "select", "gaps"),
        ("none", "as_strided", "all"),
        ("all", "two", "column"),
    ],
)
def test_a_scatter_copies_the_memory_around_its_input(before, scatter, after, backend, device):
    def fn(x):
        UPDATES[before](x)
        y = SCATTERS[scatter](x)
        UPDATES[after](x)
        return y.as_strided((3, 3), (5, 1), 12) + 1

    calls = [(rand(device, 80).as_strided((4, 4), (7, 1), at),) for at in (7, 14, 0)]
    as_eager(fn, *calls, backend=backend)


@pytest.mark.parametrize(
    ("before", "scatter", "after"),
    [
        ("none", "diagonal", "none"),
        ("all", "slice of a view", "none"),
        ("none", "as_strided", "none"),
        ("none", "select", "column"),
    ],
)
def test_a_returned_scatter_has_the_memory_around_its_input(before, scatter, after, device):
    def fn(x):
        UPDATES[before](x)
        y = SCATTERS[scatter](x)
        UPDATES[after](y)
        return y

    def seen(run, at):
        y = run(torch.arange(80.0, device=device).as_strided((4, 4), (7, 1), at))
        return y.storage_offset(), y.as_strided((at + 25,), (1,), 0)

    torch._dynamo.reset()
    compiled = torch.compile(fn, fullgraph=True)
    for at in (14, 7, 0, 21):
        torch.testing.assert_close(seen(compiled, at), seen(fn, at))


def test_a_scatter_whose_gaps_nobody_gets_keeps_its_code(device):
    def fn(x, dense):
        return SCATTERS["select"](x) + 1, SCATTERS["select"](dense)

    call = rand(device, 4, 8)[:, ::2], rand(device, 4, 4)
    assert keeps_its_code("view.returned_scatter", fn, call)


@pytest.mark.parametrize("backend", ["inductor", "eager"])
def test_a_scatter_takes_a_slice_of_an_empty_batch(backend, device):
    def fn(x, keep):
        rows = x[keep][:, :2]
        return rows.select_scatter(rows[:, 1] * 2, 1, 0), rows.slice_scatter(rows + 1, 2) * 2

    x = rand(device, 8, 6, 4)
    as_eager(fn, *[(x, keep) for keep in masks(device, 8, 4, 0, 1)], backend=backend)


def test_two_ops_update_a_scatter_of_a_slice_at_any_offset(device):
    sense_ = ops().sense_

    def fn(x):
        y = x.slice_scatter(x)
        sense_(y, False)
        sense_(y[1:], False)
        return y

    as_eager(fn, *[(rand(device, 60).as_strided((4, 4), (8, 2), at),) for at in (13, 6)])


@pytest.mark.parametrize("cut", [lambda y: y[1:], lambda y: y.t()[1:, ::2]])
def test_an_op_updates_a_part_of_a_scatter_into_a_diagonal(cut, device):
    sense_ = ops().sense_

    def fn(x):
        y = x.diagonal_scatter(x.diagonal().flip(0))
        sense_(cut(y))
        return y * 2

    as_eager(fn, *[(rand(device, 40)[at : at + 16].view(4, 4),) for at in (9, 19)])


def test_a_returned_scatter_takes_an_empty_slice(device):
    same(lambda x: x.select_scatter(x[:, 0], 1, 1), (rand(device, 40)[10:10].view(6, 5, 0),))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.select_scatter(x[:, 0], 1, 1).as_strided((2, 2), (3, 1)) * 2,
        lambda x: x.as_strided_scatter(x[0] * 2, (3,), (1,)) * 2,
    ],
)
def test_a_scatter_reads_nothing_before_a_slice_whose_offset_is_not_guarded(fn, device):
    far, near = (rand(device, at + 24)[at:].view(3, 8)[:, :6:2] for at in (7777, 0))
    (source,) = code_of(fn, (far,))
    assert "-7777" not in source
    as_eager(fn, (far,), (near,))


def test_a_window_reads_around_a_scatter_into_an_empty_slice(device):
    def fn(x):
        return x.select_scatter(x[:, 0], 1, 1).as_strided((2, 2), (3, 1)) * 2

    as_eager(fn, *[(rand(device, 20)[at:at].view(6, 5, 0),) for at in (10, 3)])


def test_a_window_reads_the_storage_of_an_empty_input(device):
    calls = [(rand(device, 40)[at:at],) for at in (16, 3)]
    as_eager(lambda x: x.as_strided((2, 2), (3, 1)) * 2, *calls)
    as_eager(lambda x: x.as_strided((2, 2), (3, 1), 5) * 2, *calls)
