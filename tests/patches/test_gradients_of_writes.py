"""Gradients that pass through an update of an input, or of a base with a storage offset."""

import pytest
import torch

from strideguard.patches import PATCHES, torch_version
from strideguard.patches._infra.demo import rand
from tests.support import DOUBLE, as_eager, keeps_its_code

BACKENDS = pytest.mark.parametrize("backend", ["inductor", "aot_eager"])


def at_an_offset(base, x):
    base.as_strided((3,), (5,), 17).copy_(x)


def twice(base, x):
    at_an_offset(base, x)
    base[1:].as_strided((3,), (1,), 20).mul_(x)


def on_the_diagonal(base, x):
    base[:3, :3].add_(x)
    base.fill_diagonal_(2.0)


def on_a_wrapped_diagonal(base, x):
    base[:3, :3].add_(x)
    base[:, :2].fill_diagonal_(2.0, wrap=True)


@pytest.mark.sampled
@BACKENDS
@pytest.mark.parametrize("stride", [(4, 1), (1, 4), (5, 1)])
@pytest.mark.parametrize("write", [at_an_offset, twice, on_the_diagonal, on_a_wrapped_diagonal])
def test_a_write_at_an_offset_finds_its_gradient(write, stride, backend, device):
    def fn(base, x):
        write(base, x)
        return base.cumsum(1).square()

    bases = [rand(device, 60).as_strided((4, 4), stride, at) for at in (12, 16, 13)]
    as_eager(fn, *[(base, rand(device, 3, grad=True)) for base in bases], backend=backend)


@BACKENDS
def test_a_diagonal_is_filled_in_every_slice(backend, device):
    calls = [(rand(device, 60).as_strided((4, 4), (1, 5), at),) for at in (7, 14, 0)]
    as_eager(lambda x: x.fill_diagonal_(3.0) + 1, *calls, backend=backend)


def test_a_wrapped_diagonal_takes_any_size_and_offset(device):
    calls = [
        (rand(device, 200).as_strided((n, m), (m, 1), n),)
        for n, m in [(7, 2), (8, 3), (9, 3), (13, 4), (4, 3), (3, 5)]
    ]
    as_eager(lambda x: x.fill_diagonal_(3.0, wrap=True) + 1, *calls, dynamic=True)


def test_a_write_into_a_base_without_an_offset_keeps_its_code(device):
    def fn(x):
        return x.sin().fill_diagonal_(0).square()

    assert keeps_its_code("view.offset_gradient", fn, (rand(device, 4, 4, grad=True),))


class Triples(torch.autograd.Function):
    """Its backward is not the derivative, so that a gradient by any other way shows."""

    @staticmethod
    def forward(ctx, x, y):
        ctx.mark_dirty(x)
        x.mul_(2).add_(y)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * 3, grad * 5


def dirty_input(x, y):
    return Triples.apply(x, y).sin()


def dirty_twice(x, y):
    Triples.apply(Triples.apply(x, y), y)
    return x.sin()


def dirty_view(x, y):
    Triples.apply(x[1], y)
    return x.sin()


def dirty_after_an_update(x, y):
    return Triples.apply(x.add_(y), y) * 2


traces_dirty = pytest.mark.skipif(
    not PATCHES["alias.dirty"].needed_on(torch_version()), reason="mark_dirty breaks the graph"
)


@traces_dirty
@BACKENDS
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("fn", [dirty_input, dirty_twice, dirty_view, dirty_after_an_update])
def test_an_input_that_is_marked_dirty_has_the_gradient_of_its_function(fn, grad, backend, device):
    x, y = rand(device, 3, 4, grad=grad) + 1, rand(device, 3, 4, grad=True)
    as_eager(fn, (x, y[1] if fn is dirty_view else y), backend=backend)


@traces_dirty
def test_a_dirty_intermediate_keeps_its_code(device):
    fn, call = lambda x: dirty_input(x.cos(), x), (rand(device, 4, grad=True),)
    assert keeps_its_code("alias.dirty", fn, call)


def by_a_clone(x):
    new = x.clone()
    new[1:] = new[1:].cumsum(1)
    x.copy_(new.clone())


UPDATES = {
    "rows": lambda x: x[1:].renorm_(2, 0, 0.5),
    "index": lambda x: x.index_put_((x[0].argmax()[None],), x[1] * 2),
    "two indices": lambda x: (UPDATES["index"](x), x.sum(), UPDATES["index"](x)),
    "a view of it": lambda x: UPDATES["index"](x.view(2, 8).view(4, 4).t()),
    "custom op": DOUBLE,
    "foreach": lambda x: torch._foreach_add_([x], 1.0),
    "a clone": by_a_clone,
}


@pytest.mark.parametrize("name", UPDATES)
def test_backward_does_not_overwrite_an_input_that_forward_has_updated(name, device):
    def fn(cache, weight):
        UPDATES[name](cache)
        return cache * weight

    as_eager(fn, (rand(device, 4, 4), rand(device, 4, 4, grad=True)))


def test_backward_does_not_overwrite_an_input_with_an_earlier_value(device):
    def fn(cache, weight):
        UPDATES["index"](cache)
        y = cache.clone() * weight
        UPDATES["rows"](cache)
        return y

    as_eager(fn, (rand(device, 4, 4), rand(device, 4, 4, grad=True)))


def test_backward_still_reuses_a_new_value_that_has_memory_of_its_own(device):
    def fn(state, weight):
        return state.copy_(state @ state) * weight

    call = rand(device, 4, 4), rand(device, 4, 4, grad=True)
    assert keeps_its_code("alias.donation", fn, call)


TURNS = {
    "t_": lambda view: view.t_(),
    "squeeze_": lambda view: view[None].squeeze_(0),
    "twice": lambda view: view.unsqueeze_(0).transpose_(1, 2)[0],
    "under its old name": lambda view: (view.contiguous().t_(), view)[1],
}


@BACKENDS
@pytest.mark.parametrize("name", TURNS)
def test_a_write_through_a_view_that_was_turned_in_place(name, backend, device):
    def fn(x, y):
        view = TURNS[name](x[:])
        view[0].add_(y)
        return view, x.cumsum(0)

    as_eager(fn, (rand(device, 3, 3), rand(device, 3, grad=True)), backend=backend)


def test_a_turned_view_that_is_only_read_keeps_its_code(device):
    call = (rand(device, 3, 4, grad=True),)
    assert keeps_its_code("view.turned", lambda x: x.sin()[1:].unsqueeze_(0).cos(), call)


@pytest.mark.parametrize("backend", ["aot_eager", "aot_eager_decomp_partition"])
@pytest.mark.parametrize("grad", [False, True])
def test_other_backends_do_not_recompute_from_an_updated_input(grad, backend, device):
    def fn(state, weight):
        y = state[1:].clone() * weight + (state.t() + 1).sin().t()[1:] * weight
        state.mul_(3)
        return y

    as_eager(
        fn, (rand(device, 4, 4, grad=grad) + 1, rand(device, 3, 4, grad=True)), backend=backend
    )


@pytest.mark.parametrize("updated", ["view", "base"])
def test_a_foreach_update_reaches_the_gradient_of_a_view(updated, device):
    def fn(x):
        base = x + 1
        view = base.t()
        torch._foreach_mul_([view if updated == "view" else base], 2.0)
        return view.sin()

    as_eager(fn, (rand(device, 3, 4, grad=True),), backend="aot_eager")


def test_a_returned_window_has_no_gradient_beyond_its_view_of_a_dynamic_length(device):
    def fn(x):
        return x[: x.size(0) // 2].as_strided((5,), (1,)), x.sin()

    as_eager(fn, *[(rand(device, n, grad=True),) for n in (6, 8)], dynamic=True)


def test_a_returned_window_of_static_sizes_keeps_its_code(device):
    def fn(x):
        return x.sin()[:3].as_strided((5,), (1,))

    assert keeps_its_code("alias.returned_window", fn, (rand(device, 6, grad=True),))
