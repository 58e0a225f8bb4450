"""The watch compares a compiled function with its Python, where that can run again."""

import collections

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import strideguard
from strideguard import LayoutError
from strideguard.patches._infra.demo import rand

pytestmark = pytest.mark.short


def compiled(fn):
    return torch.compile(fn, backend="aot_eager", fullgraph=True)


def _stale(device):
    """Returns a function that updates state, and what changes it behind Dynamo's back."""
    model = nn.Sequential(collections.OrderedDict(norm=nn.BatchNorm1d(4), act=nn.Tanh())).to(device)

    def fn(x, scale=2, *more, shift=1, **options):
        return {"y": model.act(model.norm(x.mul_(scale))) + shift, "n": len(more)}

    return model, fn, lambda: model.act.register_forward_hook(lambda _, __, out: out * 0.5)


def _history(device, wrap):
    torch.manual_seed(0)
    model, fn, change = _stale(device)
    step, x, seen = wrap(fn), rand(device, 3, 4), []
    for n in range(5):
        if n == 1:
            change()
        seen.append(step(x, 2, None, shift=3))
    return seen, x, model.state_dict()


def test_a_change_that_the_guards_miss_gives_the_pythons_results_and_updates(device):
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=True), strideguard.watch() as watch:
        got = _history(device, compiled)
    assert_close(got, _history(device, lambda fn: fn))
    assert len(watch.faults) == 1 and "Dynamo" in watch.faults[0].fix


def test_a_constant_of_the_trace_is_compared():
    sizes = {"n": 1}

    def fn(x):
        return x + 1, 1 if sizes["n"] == 1 else 2

    options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    step = torch.compile(fn, options=options)
    with strideguard.watch("raise"):
        step(torch.ones(2))
        sizes["n"] = 2
        for _ in range(5):
            with pytest.raises(LayoutError, match=r"output\[1\] is 1, in eager 2"):
                step(torch.ones(2))


FACTORS = {"backward": 2}


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * FACTORS["backward"]


def test_a_traced_backward_is_compared(monkeypatch):
    x = torch.ones(2, requires_grad=True)
    options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    step = torch.compile(lambda x: Scaled.apply(x).sum(), options=options)
    with strideguard.watch() as watch:
        step(x).backward()
        assert not watch.faults
        monkeypatch.setitem(FACTORS, "backward", 5)
        step(x).backward()
    assert x.grad.tolist() == [7, 7] and watch.faults[0].kind == "gradient"


def _noting(seen):
    return lambda x: seen.append(1) or x + 1


def _asking(seen):
    return lambda x: x + 1 if torch.compiler.is_compiling() else seen.append(2)


def _taking_a_constant(seen):
    constant = torch.compiler.assume_constant_result(lambda: seen.append(1) or len(seen))
    return lambda x: x + constant()


def _breaking(seen):
    note = torch.compiler.disable(lambda: seen.append(1))
    return lambda x: (x + 1, note())[0]


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (_noting, "side effects"),
        (_asking, "whether it is being compiled"),
        (_taking_a_constant, "taken as a constant"),
        (_breaking, "more than one graph"),
    ],
)
def test_python_that_may_not_run_again_is_named_and_left_alone(make, reason):
    want, seen = [], []
    torch.compile(make(want), backend="aot_eager")(torch.ones(2))
    torch._dynamo.reset()
    with strideguard.watch("raise") as watch:
        torch.compile(make(seen), backend="aot_eager")(torch.ones(2))
    assert seen == want and [reason in text for text in watch.not_checked] == [True]


def test_the_python_cannot_write_to_what_the_trace_has_not_seen():
    layer, count = nn.Tanh(), torch.zeros(())
    step = compiled(lambda x: layer(x))
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=True), strideguard.watch() as watch:
        step(torch.ones(2))
        layer.register_forward_hook(lambda *_: count.add_(1) and None)
        step(torch.ones(2))
    assert count == 0 and "would reach the program's own state" in watch.not_checked[0]


def test_any_signature_and_closure_is_handed_on():
    outer = 3

    class Model(nn.Linear):
        def forward(self, x, /, y=1, *, z):
            return sum(super(Model, self).forward(x) * y * outer + z for _ in range(2))

    model, x = Model(2, 2), torch.ones(2)
    with strideguard.watch("raise") as watch, torch.no_grad():
        assert_close(compiled(model)(x, z=4), model(x, z=4))
    assert not watch.not_checked
