"""The patches beside the rest of the stack."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from strideguard.patches._infra.demo import masks, rand
from tests.support import python, same

TRAINING = """
import sys, torch, torch.distributed as dist

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(6, 6), torch.nn.Linear(2, 2)

    def forward(self, x):
        return self.second((self.first(x) + 1)[:, 2:].as_strided((2, 2), (6, 1)))

dist.init_process_group("gloo")
assert "strideguard" in sys.modules
gradients = []
for wrap in (lambda model: model, torch.compile):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(Net())
    torch.manual_seed(dist.get_rank())
    wrap(model)(torch.randn(4, 6)).square().sum().backward()
    gradients.append([p.grad for p in model.parameters()])
torch.testing.assert_close(*gradients)
print("agrees")
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_two_process_ddp_under_torchrun_with_the_variable(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    launch = [
        "--nnodes=1",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    done = python(
        "-m",
        "torch.distributed.run",
        *launch,
        "train.py",
        cwd=tmp_path,
        STRIDEGUARD="1",
        GLOO_SOCKET_IFNAME="lo",
    )
    assert done.stdout.count("agrees") == 2


@pytest.mark.slow
def test_inductors_compile_workers_start_with_the_variable():
    python(
        """
        import torch, os
        from torch._inductor.async_compile import AsyncCompile
        from strideguard import status
        from strideguard.patches.view.as_strided import demo

        rows = AsyncCompile.process_pool().submit(status).result(timeout=200)
        assert "unavailable" not in {row.state for row in rows}, rows
        assert {row.name: row.state for row in rows}["conv.format"] == "active"
        fn, calls = demo("cpu")[:2]
        torch.testing.assert_close(torch.compile(fn)(*calls[0]), fn(*calls[0]))
        """,
        STRIDEGUARD="1",
        TORCHINDUCTOR_COMPILE_THREADS="2",
    )


def block(x, weight):
    return F.conv2d(x, weight).sin()[:, 1:].as_strided((3, 4), (9, 2)).square()


def test_autocast(device):
    def fn(x, weight, keep):
        with torch.autocast(device, torch.bfloat16):
            rows = x[keep]
            torch._check(rows.size(0) >= 1)
            return F.conv2d(rows, weight).tanh()

    x, weight = rand(device, 6, 4, 5, 5, grad=True), rand(device, 8, 4, 3, 3, last=True, grad=True)
    same(fn, *[(x, weight, keep) for keep in masks(device, 6, 3, 4)])


def test_activation_checkpointing(device):
    def fn(x, weight):
        return checkpoint(block, x, weight, use_reentrant=False)

    same(fn, (rand(device, 2, 4, 5, 5, grad=True), rand(device, 4, 4, 3, 3, grad=True)))


@pytest.mark.long
def test_a_package_loads_where_strideguard_cannot_be_imported(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x, weight, keep):
            return F.conv2d(x[keep], weight).relu().mean((2, 3))

    args = rand("cpu", 6, 4, 7, 7), rand("cpu", 5, 4, 3, 3), *masks("cpu", 6, 3)
    torch._inductor.aoti_compile_and_package(
        torch.export.export(Model(), args), package_path=str(tmp_path / "model.pt2")
    )
    torch.save((args, Model()(*args)), tmp_path / "data.pt")
    python(
        """
        import sys
        sys.modules["strideguard"] = None
        import torch, torch._inductor.codecache
        args, expected = torch.load("data.pt")
        torch.testing.assert_close(torch._inductor.aoti_load_package("model.pt2")(*args), expected)
        """,
        cwd=tmp_path,
    )
