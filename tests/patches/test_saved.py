"""The caller may update whatever eager does not save for backward."""

import pytest
import torch
from torch._dynamo import compiled_autograd
from torch.utils.checkpoint import checkpoint

from strideguard.patches._infra.demo import rand
from strideguard.patches.alias import saved
from tests.support import as_eager, code_of, keeps_its_code


def gradient(fn, update, device, seed, backward=torch.Tensor.backward):
    torch.manual_seed(seed)
    x, scale, weight = rand(device, 6, 8), rand(device, 5), rand(device, 8, 5, grad=True)
    logits, loss = fn(x, scale, weight)
    update(logits, scale)
    backward(loss)
    return weight.grad


def compiled(fn):
    torch._dynamo.reset()
    return torch.compile(fn, fullgraph=True)


def shifted(x, scale, weight):
    logits = x @ weight
    return logits, ((logits + 1).sin() * (scale + 1)).sum()


UPDATES = {
    "result": lambda logits, scale: logits.div_(2),
    "detached_row": lambda logits, scale: logits.detach()[1].zero_(),
    "input": lambda logits, scale: scale.add_(3),
}


@pytest.mark.parametrize("name", UPDATES)
def test_at_every_step(name, device):
    fn = compiled(shifted)
    for seed in range(6):
        grads = (gradient(each, UPDATES[name], device, seed) for each in (fn, shifted))
        torch.testing.assert_close(*grads)


def test_after_a_warm_up_and_in_layers_that_share_a_graph(device):
    def stack(layer):
        def run(x, scale, weight):
            total = 0
            for _ in range(5):
                logits, loss = layer(x, scale, weight)
                total = total + loss + logits.relu_().sum()
            return logits, total

        return run

    fn = compiled(shifted)
    gradient(fn, lambda *_: None, device, 0, backward=lambda loss: None)
    grads = (gradient(stack(each), lambda *_: None, device, 1) for each in (fn, shifted))
    torch.testing.assert_close(*grads)


def test_an_update_that_starts_in_a_later_step_is_explained():
    fn = compiled(shifted)
    for step in range(2):
        gradient(fn, lambda *_: None, "cpu", step)
    with pytest.raises(RuntimeError, match=r"(?s)inplace operation.*first step.*Update a clone"):
        gradient(fn, UPDATES["result"], "cpu", 2)


def test_what_eager_saves_still_raises():
    fn = compiled(lambda x, scale, weight: (y := x @ weight, y.sin().sum()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(fn, UPDATES["result"], "cpu", 0)


@pytest.mark.parametrize(("backward", "most"), [(torch.Tensor.backward, 1), (lambda loss: None, 3)])
def test_a_caller_that_updates_nothing_pays_only_at_first(backward, most, monkeypatch):
    steps, keep = set(), saved._Kept.__init__
    monkeypatch.setattr(saved._Kept, "__init__", lambda *a: (steps.add(seed), keep(*a))[1])
    fn = compiled(shifted)
    for seed in range(8):
        gradient(fn, lambda *_: None, "cpu", seed, backward)
    assert steps == set(range(most))


def test_under_a_checkpoint_and_compiled_autograd():
    def traced(loss):
        with compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
            loss.backward()

    want, fn = gradient(shifted, lambda *_: None, "cpu", 0), compiled(shifted)
    again = lambda *args: checkpoint(fn, *args, use_reentrant=False)  # noqa: E731
    torch.testing.assert_close(gradient(again, lambda *_: None, "cpu", 0), want)
    torch.testing.assert_close(
        gradient(compiled(shifted), UPDATES["result"], "cpu", 0, traced), want
    )


class Scales(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y, scale):
        ctx.scale = scale
        return y.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale, None


def test_backward_sees_the_update_of_what_a_function_keeps_on_its_context():
    def fn(x, scale, weight):
        return x + 1, Scales.apply(x @ weight, scale).sum()

    grads = (gradient(each, UPDATES["input"], "cpu", 0) for each in (compiled(fn), fn))
    torch.testing.assert_close(*grads)


def _gain_gradient(wrap, device, inner=lambda fn, x: fn(x)):
    torch.manual_seed(0)
    x, gain = rand(device, 6, 8, grad=True), torch.nn.Parameter(rand(device, 8))
    loss = wrap(lambda x: inner(lambda x: (x.sin() * (1 + gain)).sum(), x))(x)
    with torch.no_grad():
        gain.mul_(3)
    loss.backward()
    return x.grad


def test_a_parameter_may_be_stepped_before_backward(device):
    torch.testing.assert_close(
        _gain_gradient(compiled, device), _gain_gradient(lambda f: f, device)
    )


def test_parameters_are_copied_only_within_a_budget(monkeypatch):
    monkeypatch.setattr(saved, "_MOST_PARAMETER_BYTES", 31)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        _gain_gradient(compiled, "cpu")


def test_a_checkpoint_never_gets_a_parameters_old_value():
    """Eager computes it again with the new one."""
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        _gain_gradient(compiled, "cpu", lambda fn, x: checkpoint(fn, x, use_reentrant=False))


def test_a_loss_may_pass_through_a_graph_after_its_backward():
    def step(x, weight):
        with torch.autocast("cpu"):
            loss = (x @ weight).sum()
            loss.backward()
        return loss

    torch._dynamo.reset()
    args = rand("cpu", 2, 3), rand("cpu", 3, 4, grad=True)
    torch.testing.assert_close(torch.compile(step)(*args), step(*args))


SAVED = {"broadcast": lambda y: y[..., :1].expand(y.shape), "rows": lambda y: y[:, 1:]}


@pytest.mark.parametrize("name", SAVED)
def test_a_view_that_is_saved_without_its_gaps_takes_any_size_in_one_graph(name, device):
    def fn(x):
        return torch.nn.functional.max_pool3d(SAVED[name](x.sin())[None], 2)

    calls = [(rand(device, 6, 4, 4, n).permute(3, 2, 1, 0).requires_grad_(),) for n in (5, 7, 9)]
    as_eager(fn, *calls, dynamic=True)
    assert len(code_of(fn, *calls, sizes="dynamic")) == 2


def test_what_is_saved_as_it_was_traced_keeps_its_code(device):
    def fn(x):
        query, key = (x @ x.new_ones(8, 8)).chunk(2, -1)
        return (query @ key.mT).softmax(-1)

    calls = [(rand(device, 3, n, 8, grad=True),) for n in (5, 7)]
    assert keeps_its_code("view.saved_strides", fn, *calls, sizes="dynamic")
