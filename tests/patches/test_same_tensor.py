"""Ops that return their input, or are given one tensor twice."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from strideguard.patches import torch_version
from strideguard.patches._infra.demo import rand
from tests.support import as_eager, keeps_its_code, same

BACKENDS = pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
IDLE = {
    "evaluation": lambda x: F.dropout(x, 0.5, training=False),
    "p=0": lambda x: F.dropout(x, 0.0),
    "module": torch.nn.Dropout().eval(),
    "alpha": lambda x: F.alpha_dropout(x, 0.5),
    "channels": lambda x: F.dropout1d(x, 0.5, training=False),
}


@BACKENDS
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", IDLE)
def test_a_write_to_an_idle_dropout_reaches_its_input(name, grad, backend, device):
    def fn(x):
        y = x + 1
        IDLE[name](y).mul_(3)
        return y * 2

    as_eager(fn, (rand(device, 3, 4, grad=grad),), backend=backend)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_idle_dropout_of_an_input_is_that_input(mode, device):
    with mode():
        x = rand(device, 4, 6)[:, ::2]
        got = torch.compile(lambda x: F.dropout(x, 0.5, training=False), fullgraph=True)(x)
    assert (got.data_ptr(), got.stride()) == (x.data_ptr(), x.stride())


def test_an_exported_idle_dropout_passes_a_write_on(device):
    class Model(torch.nn.Module):
        def forward(self, x):
            y = x + 1
            F.dropout(y, 0.5, training=False).mul_(3)
            return y

    x = rand(device, 3, 4)
    program = torch.export.export(Model(), (x,)).run_decompositions()
    torch.testing.assert_close(program.module()(x), Model()(x))


def test_a_write_to_the_input_reaches_an_idle_dropout_in_a_checkpoint(device):
    def block(x):
        y = x + 1
        z = IDLE["p=0"](IDLE["p=0"](y)[1:])
        y *= 3
        return z.sin()

    call = (rand(device, 3, 4, grad=True),)
    as_eager(lambda x: checkpoint(block, x, use_reentrant=False), call)


@pytest.mark.skipif(torch_version() >= (2, 14), reason="stock torch refuses these")
@pytest.mark.parametrize("strides", [(4, 1), (8, 2), (0, 1)])
def test_control_flow_still_takes_an_idle_dropout(strides, device):
    def fn(x):
        idle = IDLE["evaluation"]
        return torch.cond(x.sum() > 0, lambda a, b: idle(a), torch.add, (x, idle(x))) + 1

    as_eager(fn, (rand(device, 24).as_strided((3, 4), strides),))


@pytest.mark.skipif(torch_version() >= (2, 14), reason="stock torch refuses these")
@pytest.mark.parametrize("strict", [False, True])
def test_exported_control_flow_takes_an_idle_dropout_of_a_slice(strict, device):
    class Model(torch.nn.Module):
        def forward(self, x):
            idle = IDLE["p=0"]
            return torch.cond(x.sum() > 0, lambda a, b: idle(a), lambda a, b: a + b, (x, idle(x)))

    x = rand(device, 3, 8).abs()[:, ::2]
    program = torch.export.export(Model(), (x,), strict=strict).run_decompositions()
    torch.testing.assert_close(program.module()(x), x)


@pytest.mark.parametrize("train", [False, True])
def test_a_dropout_between_layers_keeps_its_code(train, device):
    def fn(x, w):
        y = F.dropout(x @ w, 0.1, train)
        y += x
        return F.dropout(y.relu(), 0.1, train) @ w

    call = (rand(device, 8, 8), rand(device, 8, 8, grad=train))
    assert keeps_its_code("alias.dropout", fn, call)


UNSAFE = {
    "chunk": lambda x: x.unsafe_chunk(2, 1)[1],
    "split": lambda x: torch.unsafe_split(x, 2)[0],
    "sizes": lambda x: x.unsafe_split_with_sizes([1, 2])[1],
    "dequantize": lambda x: x.dequantize(),
}


@BACKENDS
@pytest.mark.parametrize("name", UNSAFE)
def test_an_unsafe_view_and_its_input_see_each_others_writes(name, backend, device):
    def fn(x, w):
        UNSAFE[name](x).mul_(3)
        y = x + 1
        part = UNSAFE[name](y)
        y.sin_()
        return x * w, part * 2

    as_eager(fn, (rand(device, 3, 8)[:, ::2], rand(device, 4, grad=True)), backend=backend)


def test_an_exported_unsafe_view_passes_a_write_on(device):
    class Model(torch.nn.Module):
        def forward(self, x):
            y = x + 1
            UNSAFE["chunk"](y).mul_(3)
            return y

    x = rand(device, 3, 4)
    program = torch.export.export(Model(), (x,)).run_decompositions()
    torch.testing.assert_close(program.module()(x), Model()(x))


def test_gates_that_are_updated_in_place_keep_their_code(device):
    def cell(x, w):
        gate, value = (x @ w).unsafe_chunk(2, 1)
        return gate.sigmoid_() * value.tanh_()

    call = (rand(device, 8, 8), rand(device, 8, 8))
    assert keeps_its_code("alias.unsafe_views", cell, call)


HIDDEN = {
    "unsafe_chunk": lambda x: UNSAFE["chunk"](x.mul_(2)),
    "dequantize": lambda x: x.mul_(2).dequantize(),
    "set_ to rows": lambda x: x.new_empty(0).set_(x[1:]).mul_(2),
    "set_ to all": lambda x: x.sin().set_(x).mul_(2)[1],
    "set_ before the update": lambda x: (x.new_empty(0).set_(x[1:]), x.mul_(2))[0],
}


@BACKENDS
@pytest.mark.parametrize("name", HIDDEN)
def test_a_hidden_view_of_an_updated_input_is_returned_as_one(name, backend, device):
    def written_afterwards(fn):
        x = torch.arange(12.0, device=device).view(3, 4).clone()
        return fn(x).add_(100), x

    compiled = torch.compile(HIDDEN[name], backend=backend, fullgraph=True)
    torch.testing.assert_close(written_afterwards(compiled), written_afterwards(HIDDEN[name]))


def test_a_tensor_that_is_set_and_only_read_keeps_its_code(device):
    def fn(x):
        return x.new_empty(0).set_(x.mul_(2)[1:]) + 1

    assert keeps_its_code("alias.set_view", fn, (rand(device, 3, 4),))


FOREACH = {
    "tied": lambda a, b: torch._foreach_add_([a, b, a], [b, b, b]),
    "one scalar": lambda a, b: torch._foreach_mul_([a, a], 3),
    "a scalar each": lambda a, b: torch._foreach_mul_([a, a], [2, 3]),
    "one tensor": lambda a, b: torch._foreach_mul_([a, a], b[0, 0].clone()),
    "overlapping rows": lambda a, b: torch._foreach_add_([a[:2], a[1:]], [b[:2], b[1:]], alpha=2),
    "read later": lambda a, b: torch._foreach_add_([a, b], [b, a]),
    "copied round": lambda a, b: torch._foreach_copy_([a[0], a[1]], [a[2], a[0]]),
    "unary": lambda a, b: torch._foreach_sin_([a, b, a.t()]),
    "average": lambda a, b: torch._foreach_lerp_([a, a], [b, b], 0.3),
    "fast average": lambda a, b: torch._foreach_lerp_([a[0], a[1]], [a[1], a[0]], 0.8),
    "addcmul": lambda a, b: torch._foreach_addcmul_([a, a], [b, b], [b, b], [2, 3]),
}


@pytest.mark.sampled
@BACKENDS
@pytest.mark.parametrize("name", FOREACH)
def test_a_foreach_op_takes_its_tensors_in_turn(name, backend, device):
    def fn(a, b):
        FOREACH[name](a, b)
        return a + b

    calls = [(rand(device, 3, n), rand(device, 3, n) + 1) for n in (4, 5)]
    as_eager(fn, *calls, backend=backend)


def test_a_foreach_op_on_a_parameter_given_twice(device):
    def step(weights, steps):
        torch._foreach_sub_(weights, steps)

    weight = rand(device, 4)
    same(step, ([weight, rand(device, 4), weight], list(rand(device, 3, 4))))


@pytest.mark.parametrize("sizes", ["static", "dynamic"])
def test_a_foreach_op_on_the_pieces_of_a_bucket_keeps_its_code(sizes, device):
    def fn(bucket, steps):
        torch._foreach_add_(list(bucket.unbind()), list(steps.unbind()))

    call = (rand(device, 3, 8), rand(device, 3, 8))
    assert keeps_its_code("alias.foreach", fn, call, sizes=sizes)


NUMPY = {
    "flatten": lambda a: a.flatten(),
    "astype": lambda a: a.astype("float32"),
    "ravel": lambda a: a.ravel(),
}


@pytest.mark.parametrize("name", NUMPY)
def test_an_array_is_copied_where_numpy_copies_it(name):
    def fn(x):
        NUMPY[name](x.numpy())[1] = 5
        return x * 2

    as_eager(fn, (rand("cpu", 3, 4),))


def test_a_flattened_array_that_is_only_read_keeps_its_code():
    fn = lambda x: torch.from_numpy(x.numpy().flatten().astype("float32") * 2)  # noqa: E731
    assert keeps_its_code("alias.numpy_copies", fn, (rand("cpu", 3, 4),))


@pytest.mark.parametrize(
    "use",
    [
        lambda y: y.flatten()[1:] * 2,
        lambda y: y[0].add_(1) + y.chunk(2)[1],
        lambda y: torch.vmap(lambda s: y * s)(y[0] + 1),
    ],
)
@pytest.mark.parametrize("first", [(0,), (4, 4)])
def test_a_tensor_that_was_set_is_used_with_its_new_layout(device, use, first):
    def fn(x):
        return use(x.new_empty(first).set_(x[1:].t()))

    as_eager(fn, (rand(device, 5, 4),), (rand(device, 7, 6),), backend="aot_eager")
