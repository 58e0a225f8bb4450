"""Updates of a tensor's shape or memory, and updates that are made where the trace cannot see."""

import re

import pytest
import torch

from strideguard.patches import torch_version
from strideguard.patches._infra.demo import rand
from strideguard.patches._infra.probes import rotate_, sense, sense_
from tests.support import as_eager, code_of, line_of, same

RESHAPES = {
    "method": lambda y: y.t_(),
    "function": lambda y: torch.as_strided_(y, (2, 2), (1, 3)),
    "operator": lambda y: torch.ops.aten.unsqueeze_(y, 0),
    "other_name": lambda y: y.to(y.dtype).transpose_(0, 1),
}


@pytest.mark.short
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", RESHAPES)
def test_every_name_of_a_tensor_has_its_new_shape(name, dynamic):
    def fn(x):
        y = x + 1
        RESHAPES[name](y)
        return y.shape, y.size(0), y.stride(), y.dim(), y.is_contiguous(), len(y)

    torch._dynamo.reset()
    x = torch.ones(2, 3)
    assert torch.compile(fn, backend="eager", dynamic=dynamic, fullgraph=True)(x) == fn(x)


@pytest.mark.parametrize("view", [lambda x: x[:], lambda x: x.detach(), lambda x: x[1].mul_(2)])
def test_a_view_stays_with_the_memory_that_its_base_had(view, device):
    def fn(x):
        old = view(x)
        x.data = x.new_ones(4, 5)
        return old, x * 2

    as_eager(fn, (rand(device, 2, 3),))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_an_op_sees_the_offset_of_each_updated_input(backend, device):
    calls = [(rand(device, 12)[start : start + 4],) for start in (3, 5, 0, 8)]
    as_eager(lambda x: sense(x.mul_(2)) + sense(x.add_(1)[1:]).sum(), *calls, backend=backend)


@pytest.mark.parametrize("update", [lambda y, w: y.mul_(3), lambda y, w: w.mul_(3), lambda y, w: y])
def test_a_window_beyond_its_argument_has_eagers_gradient(update, device):
    def fn(x):
        y = x * 2
        window = y[0].as_strided((2, 2), (5, 1))
        update(y, window)
        return window[1:].sin()

    as_eager(fn, (rand(device, 3, 4, grad=True),))


def test_backward_gets_what_an_input_held_before_its_update(device):
    def fn(x, state):
        y = x * state[1:].cos().exp()
        state.mul_(2)
        return y

    as_eager(fn, (rand(device, 4, grad=True), rand(device, 5)))


class Counts(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, count):
        ctx.count = count.add_(1)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        ctx.count.add_(10)
        return grad * 2, None


def test_a_counter_is_updated_in_forward_and_in_backward(device):
    as_eager(Counts.apply, (rand(device, 3, grad=True), rand(device, 2)))


class Accumulates(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        total = torch.zeros_like(x)
        ctx.save_for_backward(total)
        ctx.mark_non_differentiable(total)
        return x + 1, total

    @staticmethod
    def backward(ctx, grad, _):
        rotate_(ctx.saved_tensors[0], grad)
        return grad


def test_a_result_that_backward_updates_breaks_the_graph_or_names_its_line(device):
    def fn(x):
        y, total = Accumulates.apply(x.sin())
        return y.cos(), total

    call = (rand(device, 4, 2, grad=True),)
    with pytest.raises(torch._dynamo.exc.Unsupported, match=re.escape(line_of(fn, "apply"))):
        as_eager(fn, call)
    as_eager(fn, call, fullgraph=False)
    as_eager(lambda x: fn(x)[0], call)


class Senses(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        ctx.save_for_backward(y)
        return y.sin()

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        sense_(y[:, 1:3].mT)
        return grad * y


def test_an_op_in_backward_updates_a_view_of_an_activation_that_inductor_has_relaid(device):
    def fn(x, first, second):
        conv = torch.nn.functional.conv2d
        return conv(Senses.apply(conv(x, first)), second)

    call = rand(device, 2, 64, 4, 4), *(rand(device, 64, 64, 1, 1) / 8 for _ in range(2))
    with torch._inductor.config.patch(force_layout_optimization=True):
        same(fn, [each.requires_grad_() for each in call])


def loop(test, body, *carries):
    if torch.compiler.is_compiling():
        return torch.while_loop(test, body, carries)
    while test(*carries):
        carries = body(*carries)
    return carries


@pytest.mark.skipif(torch_version() < (2, 13), reason="a loop may update nothing")
def test_a_loop_updates_what_it_closes_over_after_the_reads_before_it(device):
    def fn(log, n):
        before = log * 2
        (n,) = loop(lambda n: n < 3, lambda n: (n + 1 + 0 * log.add_(1).sum().long(),), n)
        return before, log + n

    with torch.no_grad():
        as_eager(fn, (rand(device, 3), torch.tensor(0, device=device)))


def reshaped_before_it_is_read(x, flag):
    return (x + 1).t_().sin()


def assigned(x, flag):
    x.data = x * 2
    return x + 1


def window_inside(x, flag):
    y = x * 2
    return y.as_strided((2, 2), (4, 1)).sin()


def a_loop(x, flag):
    return loop(lambda n, y: n < 2, lambda n, y: (n + 1, y * x), flag.long(), x + 1)[1]


def a_broadcast(x, flag):
    return x * x[:, :1]


def a_slice_updated(x, flag):
    return x[1:].mul_(2).sum()


@pytest.mark.parametrize(
    "fn",
    [reshaped_before_it_is_read, assigned, window_inside, a_loop, a_broadcast, a_slice_updated],
)
def test_healthy_neighbours_keep_their_code(fn, device):
    def code(**options):
        call = rand(device, 5, 4)[1:], torch.tensor(False, device=device)
        (source,) = code_of(fn, call, **options)
        return source[source.index("async_compile = ") :]

    assert code() == code(patches=frozenset())


def scaled_then_cut(x):
    x.mul_(2)
    return x[1 : x.size(0) - 1], x.sin()


def a_column_cut_before(x):
    column = x[:, 1]
    x[1:].mul_(2)
    return column[None][:, : x.size(0) - 1], x.cos()


@pytest.mark.short
@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("fn, first", [(scaled_then_cut, 0), (a_column_cut_before, 2)])
def test_a_returned_view_lies_in_the_updated_input(fn, first, grad, backend, device):
    def observe(run, start):
        leaf = torch.arange(32.0, device=device).view(8, 4).requires_grad_(grad)
        whole = leaf * 1
        view, other = run(whole[start : start + 5])
        grads = torch.autograd.grad(view.square().sum() + other.sum(), leaf) if grad else ()
        return view, view.storage_offset(), whole, grads

    torch._dynamo.reset()
    compiled = torch.compile(fn, dynamic=True, fullgraph=True, backend=backend)
    for start in (first, 3, 1):
        torch.testing.assert_close(observe(compiled, start), observe(fn, start))


def test_a_cache_that_returns_its_filled_part_keeps_its_code(device):
    def fn(cache, positions, new):
        cache[positions] = new
        return cache[: positions.size(0) + 1]

    def code(**options):
        call = rand(device, 9, 4), torch.arange(3, device=device), rand(device, 3, 4)
        (source,) = code_of(fn, call, sizes="dynamic", **options)
        return source[source.index("async_compile = ") :]

    assert code() == code(patches=frozenset())


@pytest.mark.sampled
@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
@pytest.mark.parametrize("cut", [lambda x: x[:, :-1], lambda x: x[:, 1::2], lambda x: x[1:3]])
@pytest.mark.parametrize("updated_first", [False, True])
def test_an_op_updates_a_slice_of_an_input_that_is_a_slice(cut, updated_first, backend, device):
    def fn(x):
        if updated_first:
            x[0].add_(1)
        sense_(cut(x), False)
        return x + 1

    calls = [(rand(device, 30)[start : start + 20].view(4, 5),) for start in (5, 7, 0)]
    as_eager(fn, *calls, backend=backend)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_an_updated_input_with_a_gradient_keeps_its_place(backend, device):
    def fn(x):
        x.mul_(2)
        return x.as_strided((2, 2), (4, 2), 12) * 3, sense(x)

    def observe(run):
        leaf = torch.arange(24.0, device=device).view(6, 4).requires_grad_()
        result, seen = run((leaf * 1)[2:, ::2])
        return result, seen, torch.autograd.grad(result.sum(), leaf)

    torch._dynamo.reset()
    torch.testing.assert_close(observe(torch.compile(fn, backend=backend)), observe(fn))


def test_a_clone_of_what_a_foreach_op_has_updated_has_its_own_memory(device):
    def fn(x, y):
        torch._foreach_add_([x, y], [y * 2, x * 3])
        copy = y.clone()
        return copy, copy.slice_scatter(y, 1).mul_(2), x[1:]

    same(fn, (rand(device, 3, 4), rand(device, 3, 4)))


def test_a_result_keeps_its_strides_through_an_update_of_the_whole_and_of_a_part(device):
    def fn(x):
        whole = x.sin().cumsum_(0)
        part = whole.chunk(2, 1)[1]
        part[0:] = part + 1
        return whole, part

    same(fn, (rand(device, 4, 6, 6, 4).permute(0, 3, 1, 2),))


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_an_op_sees_the_offset_of_a_scatter_into_each_slice(backend, device):
    calls = [(rand(device, 30)[start : start + 20].view(4, 5),) for start in (5, 7, 0, 2)]
    as_eager(lambda x: sense(x.select_scatter(x[0] * 2, 0, 1)), *calls, backend=backend)
