"""An eager run gets the random numbers that compiled code has drawn."""

import pytest
import torch
import torch.nn.functional as F

from strideguard.patches._infra.demo import rand
from strideguard.replay import rng
from strideguard.replay.observer import Observer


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
