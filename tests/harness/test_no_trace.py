"""`check` and `check_op` leave the user's things as they found them."""

import pytest
import torch
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver

from strideguard import check, check_op
from strideguard.patches._infra.demo import rand
from strideguard.replay import op_plan
from tests.harness import planted


def test_a_lazy_module_is_checked_and_still_lazy(device):
    model, x = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()).to(device), rand(device, 3, 5)
    assert check(model, (x,), layouts="given").ok
    assert all(layer.has_uninitialized_params() for layer in model)
    assert model(rand(device, 3, 7)).shape == (3, 4) and model[1].num_batches_tracked == 1


def test_the_users_recompiles_are_not_spent(device):
    inner = torch.compile(lambda t: t.sin(), fullgraph=True, dynamic=False, backend="eager")
    with torch._dynamo.config.patch(recompile_limit=2):
        inner(rand(device, 3, 5))
        check(lambda t: inner(t) + 1, (rand(device, 3, 6),))
        x = rand(device, 3, 4)
        assert torch.equal(inner(x), x.sin())


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(5))

    def forward(self, t):
        self.mean.data = self.mean * 0.9 + t.mean(0) * 0.1
        return t - self.mean


@pytest.mark.parametrize("make", [Average, PerChannelMinMaxObserver], ids=["data", "resize"])
def test_a_buffer_that_gets_other_memory_is_put_back(make, device):
    model = make().to(device)
    before = {
        name: (t.clone(), t.data_ptr() * bool(t.numel())) for name, t in model.named_buffers()
    }
    check(lambda t: model(t) * 2, (rand(device, 3, 5),), layouts="given", raise_exception=False)
    for name, tensor in model.named_buffers():
        assert torch.equal(tensor, before[name][0])
        assert tensor.data_ptr() * bool(tensor.numel()) == before[name][1]


def test_the_users_generator_has_not_moved_on(device):
    generator, x = torch.Generator(device), rand(device, 3, 5)
    before = generator.get_state()

    def noisy(t, generator):
        return t.sin() + torch.randn(5, generator=generator, device=device)

    assert check(lambda t: noisy(t, generator), (x,), layouts="given").ok
    assert check_op(noisy, (x, generator), isolate=False).ok
    assert torch.equal(before, generator.get_state())


@pytest.mark.parametrize(
    ("error", "reason"), [(MemoryError("full"), "MemoryError"), (KeyError(), "check itself failed")]
)
def test_an_error_in_a_derived_layout_is_noted_and_the_others_run(error, reason, monkeypatch):
    arguments = op_plan.Plan.arguments

    def failing(plan, step):
        if step.layout == "permuted":
            raise error
        return arguments(plan, step)

    monkeypatch.setattr(op_plan.Plan, "arguments", failing)
    report = check_op(planted.sound, (torch.ones(3, 4), torch.ones(3, 4)), isolate=False)
    assert "x padded" in report.checked and "x permuted" not in report.checked
    assert any(text.startswith("x permuted") and reason in text for text in report.not_checked)
