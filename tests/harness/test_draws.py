"""An eager run gets the random numbers that compiled code has drawn."""

import pytest
import torch
import torch.nn.functional as F

import strideguard
from strideguard.patches._infra.demo import rand
from strideguard.replay import rng
from strideguard.replay.observer import Observer
from strideguard.replay.philox import Stream


@pytest.mark.triton
def test_the_numbers_drawn_for_triton_are_tritons():
    from strideguard.triton.interpreter import interpreting

    x = torch.ones(7, 50)
    with interpreting():
        torch.manual_seed(3)
        got = torch.compile(lambda x: F.dropout(x, 0.5))(x)
    torch.manual_seed(3)
    want, _ = rng.RngReplay(True).draw(torch.ops.aten.native_dropout.default, (x, 0.5, True), {})
    assert torch.equal(got, want) and 100 < got.count_nonzero() < 250


@pytest.mark.short
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_mask_of_a_half_type_is_repeated_to_the_last_element(dtype, device):
    x = torch.ones(1000, 500, dtype=dtype, device=device)
    torch.manual_seed(3)
    got = torch.compile(lambda x: F.dropout(x, 0.1))(x)
    torch.manual_seed(3)
    _, kept = rng.RngReplay(False).draw(torch.ops.aten.native_dropout.default, (x, 0.1, True), {})
    assert torch.equal(got != 0, kept)


def _ops_seen(fn, x, around):
    seen = []
    with around(Observer(lambda op, args, kwargs: seen.append(op) or op(*args, **kwargs))):
        torch.autograd.grad(fn(x.sin()).sum(), x)
    return seen


@pytest.mark.short
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.dropout(x, 0.5),
        lambda x: torch.dropout(x, 0.5, True),
        lambda x: torch.feature_dropout(x, 0.5, True),
        lambda x: torch.alpha_dropout(x, 0.5, True),
        lambda x: torch.ops.aten.native_dropout(x, 0.5, True)[0],
        lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
        lambda x: x * torch.rand(8, device=x.device),
        lambda x: x * torch.rand_like(x),
        lambda x: x * torch.empty_like(x).bernoulli_(0.5),
    ],
)
def test_every_draw_is_observed_and_other_ops_run_at_full_speed(fn, device):
    x = rand(device, 2, 2, 4, 8).requires_grad_()
    everywhere = _ops_seen(fn, x, lambda observer: observer)
    seen = _ops_seen(fn, x, rng.AroundRandomOps)
    random = [op for op in everywhere if torch.Tag.nondeterministic_seeded in op.tags]
    assert random and random == [op for op in seen if op in random]
    others = {torch.ops.aten.sin.default, torch.ops.aten.cos.default}
    assert others <= set(everywhere) and others.isdisjoint(seen)


@pytest.mark.triton
@pytest.mark.short
def test_kernels_that_pack_their_numbers_are_told_from_those_that_do_not(monkeypatch):
    from torch._inductor.codegen.triton import TritonOverrides
    from torch._inductor.virtualized import V

    from strideguard.triton.interpreter import interpreting

    if not hasattr(TritonOverrides, "_can_use_4x_random"):
        pytest.skip("this torch never packs them")
    answers = []

    def as_on_a_gpu():
        answers.append(V.kernel.triton_tensor_ndim() == 1)
        return answers[-1]

    def fn(x, y):
        return F.dropout(x, 0.5).sin(), F.dropout(y, 0.5).square().sum(1)

    monkeypatch.setattr(TritonOverrides, "_can_use_4x_random", staticmethod(as_on_a_gpu))
    x, y = (rand("cpu", 16, 64, grad=True) for _ in range(2))
    with interpreting(), torch.compiler.config.patch(force_disable_caches=True):
        with strideguard.watch("raise") as watch:
            sum(map(torch.sum, torch.compile(fn)(x, y))).backward()
        torch.manual_seed(3)
        got = torch.compile(lambda x: x + torch.randn_like(x))(torch.zeros(64))
    assert {*answers} == {False, True} and not watch.not_checked
    torch.manual_seed(3)
    seed = int(torch.randint(-(2**63), 2**63 - 1, [1]))
    torch.testing.assert_close(got, Stream(seed, 64, got.device, True, True).normal())


@pytest.mark.short
def test_bernoulli_on_a_gpu_is_replayed_by_inductors_own_decomposition(monkeypatch):
    like = torch.empty(64, device="meta")
    drawn = []
    replay = rng.RngReplay(True)
    monkeypatch.setattr(replay, "_by_a_kernel", lambda op, *_: drawn.append(op) or like)
    assert replay.draw(torch.ops.aten.bernoulli_.float, (like, 0.3), {}) is like
    assert drawn == [torch.ops.aten.rand_like.default]
