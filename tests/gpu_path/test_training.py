"""A watched training with what real jobs have. It is the second part of `make gpu-report`."""

import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

import strideguard
from tests.harness.miscompiled import tanh_as_sin

MODES = ["default", pytest.param("reduce-overhead", marks=pytest.mark.long)]


class Model(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.dropout, self.patches = dropout, nn.Conv2d(3, 32, 4, 4)
        self.norm, self.qkv, self.head = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 10)

    def forward(self, images, labels):
        x = F.dropout(self.patches(images).flatten(2).mT.contiguous(), self.dropout)
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = x + F.dropout((4 * y).tanh(), self.dropout)
        return F.cross_entropy(self.head(x.mean(1)), labels)


@pytest.fixture
def one_rank(device):
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield
    dist.destroy_process_group()


def trained(device, wrap, dropout, autocast):
    torch.manual_seed(0)
    torch._dynamo.reset()
    model = Model(dropout).to(device)
    step = wrap(nn.parallel.DistributedDataParallel(model))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(5):
        optimizer.zero_grad()
        batch = torch.randn(8, 3, 16, 16, device=device), torch.randint(10, (8,), device=device)
        with torch.autocast(device, torch.bfloat16, autocast):
            loss = step(*batch)
        loss.backward()
        optimizer.step()
    return model.state_dict()


@pytest.mark.parametrize("mode", MODES)
def test_a_watched_training_is_checked_and_ends_with_the_same_weights(mode, device, one_rank):
    def compiled(model):
        return torch.compile(model, mode=mode)

    want, before = trained(device, compiled, 0.1, True), counters["inductor"]["cudagraph_skips"]
    with strideguard.watch("raise") as watch:
        got = trained(device, compiled, 0.1, True)
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert re.search(r"checked ([3-9]) calls of compiled graphs \(\1 with backward", repr(watch))
    assert all(text.startswith("the Python") for text in watch.not_checked), watch
    assert device == "cpu" or counters["inductor"]["cudagraph_skips"] == before


@pytest.mark.parametrize("mode", MODES)
def test_a_training_with_a_fault_ends_with_eagers_weights(mode, device, one_rank):
    want = trained(device, lambda model: model, 0, False)
    with tanh_as_sin(), strideguard.watch() as watch:
        got = trained(device, lambda model: torch.compile(model, mode=mode), 0, False)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert [fault.op for fault in watch.faults] == ["aten.tanh.default"]
