"""A suite that was written for CUDA, on a machine with none."""

import re

import pytest

from tests.support import python

pytestmark = pytest.mark.triton

CONFTEST = """
import torch, triton
PLATFORM = triton.runtime.driver.active.get_current_target().backend
assert PLATFORM == "cuda" and torch.cuda.is_available()
"""
SUITE = """
import pytest, torch, triton
from tests.gpu_path import idioms, kernels

def test_queries():
    cuda = torch.cuda
    assert cuda.device_count() == 1 and cuda.current_device() == 0 and cuda.is_bf16_supported()
    assert cuda.get_device_capability(torch.ones(1).cuda().device) == (8, 0)
    assert "emulated" in cuda.get_device_name(0) == cuda.get_device_properties(0).name
    assert cuda.mem_get_info()[0] > cuda.max_memory_allocated()
    assert triton.runtime.driver.active.utils.get_device_properties(0)["max_shared_mem"]
    assert torch.accelerator.current_accelerator().type == "cuda"
    with cuda.device("cuda:0"), cuda.stream(cuda.Stream()):
        cuda.current_stream().record_event().synchronize()
    cuda.synchronize()

def test_placement():
    host = torch.ones(3)
    made = [host.cuda(), host.to(0), host.to("cuda:0", torch.half), host.to(device="cuda")]
    made += [torch.tensor([1.0], device="cuda"), torch.ones_like(host, device=made[0].device)]
    with torch.device("cuda"):
        made += [torch.ones(2), torch.nn.Linear(2, 2).weight]
    assert all(t.is_cuda for t in made) and not host.is_cuda and not made[0].cpu().is_cuda
    assert made[0].device.index == made[0].get_device() == 0 and host.get_device() == -1
    made[0].add_(1)
    assert host.eq(1).all() and made[0].cuda() is made[0]
    with torch.device("meta"):
        assert torch.ones(2**40).is_meta

def test_seeds():
    draws = []
    for _ in range(2):
        torch.cuda.manual_seed_all(3)
        own = torch.Generator(device="cuda").manual_seed(3)
        draws += [torch.randn(4, device="cuda"), torch.randn(4, device="cuda", generator=own)]
    assert all(torch.equal(draws[0], each) for each in draws) and isinstance(own, torch.Generator)

def test_autocast_and_backward():
    class Product(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda")
        def forward(ctx, x):
            return x @ x

        @staticmethod
        @torch.amp.custom_bwd(device_type="cuda")
        def backward(ctx, grad):
            assert torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") == torch.half
            return torch.ones(2, 2, device="cuda")

    layer = torch.nn.Linear(2, 2).cuda()
    with torch.autocast("cuda"):
        result = Product.apply(layer.weight)
    assert result.dtype == torch.half
    result.sum().backward()
    torch.optim.AdamW(layer.parameters()).step()

def test_compiled():
    def fn(x):
        assert x.is_cuda and torch.cuda.is_available()
        return x + torch.ones(4, device="cuda") + torch.zeros(4).to("cuda")

    assert torch.compile(fn, fullgraph=True)(torch.ones(4, device="cuda")).eq(2).all()

def test_an_op_for_cuda_alone():
    @torch.library.custom_op("suite::double", mutates_args=(), device_types="cuda")
    def double(x: torch.Tensor) -> torch.Tensor:
        return kernels.double_jit(x.contiguous())

    assert double(torch.ones(2, 3, device="cuda")).eq(2).all()

def test_blind():
    kernels.BlindForward.apply(torch.randn(4, 6, device="cuda", dtype=torch.bfloat16))

def test_assembly():
    idioms.assembly[(1,)](torch.ones(16).cuda(), None, 0)

def test_too_big():
    torch.randn(2**20, 2**20, device="cuda")

@pytest.mark.strideguard(budget=5)
def test_too_slow():
    kernels.double_kernel[(10**7,)](torch.ones(1).cuda(), torch.ones(1).cuda(), 1, BLOCK=1)

def test_asks_for_the_type():
    if torch.ones(1).cuda().device.type != "cuda":
        raise ValueError("x must be a CUDA tensor")

def test_graphs():
    torch.cuda.CUDAGraph()
"""


def test_it_runs_unedited(tmp_path):
    (tmp_path / "conftest.py").write_text(CONFTEST)
    (tmp_path / "test_it.py").write_text(SUITE)
    flags = "--strideguard-emulate-cuda", "-n", "1", "-rfs"
    output = python("-m", "pytest", *flags, cwd=tmp_path, check=False).stdout
    assert re.findall(r"FAILED \S+::(\w+)", output) == ["test_blind"], output
    for text in (
        "1 failed, 6 passed, 5 skipped",
        "strideguard: the interpreter cannot run assembly",
        "elements is too big for the interpreter's budget of 20 s",
        "double_kernel would overrun the interpreter's budget of 5 s",
        "it needs more of CUDA than is emulated",
        "it needs a real GPU: ValueError: x must be a CUDA tensor",
        "not checked: 5 tests beyond the interpreter",
        "CUDA was emulated",
    ):
        assert text in output


def test_all_is_undone():
    import torch

    from strideguard.triton.cuda import emulating

    owners = torch, torch.cuda, torch.accelerator, torch.amp, torch.Tensor, torch.autocast
    before = [dict(vars(owner)) for owner in owners]
    with emulating():
        assert torch.ones(1, device="cuda").is_cuda
    for owner, old in zip(owners, before, strict=True):
        assert [name for name, value in old.items() if vars(owner)[name] is not value] == []
    assert not torch.ones(1).is_cuda and torch.ones(1).device.index is None
