"""CUDA graphs, device memory, TF32 and the driver. On a CPU, each has a stand-in."""

import pytest
import torch
from torch import Tensor
from torch._dynamo.mutation_guard import GenerationTracker
from torch.multiprocessing.reductions import StorageWeakRef

import strideguard
from strideguard import check, check_op
from strideguard.process import gpu, memory
from strideguard.replay.first_run import FirstRun
from strideguard.replay.observer import Observer
from strideguard.tensors import state
from tests.harness import miscompiled, planted
from tests.support import matmul_precision, python


def test_check_keeps_the_mode_and_replays(monkeypatch):
    from strideguard.replay.compilers import Compiled

    modes, call = [], Compiled.__call__

    def stale_from_the_third_call(self, *args, **kwargs):
        modes.append(torch._inductor.config.triton.cudagraphs)
        return call(self, *args, **kwargs) + (len(modes) >= 3)

    monkeypatch.setattr(Compiled, "__call__", stale_from_the_third_call)
    options = {"layouts": "given", "raise_exception": False}
    assert check(torch.compile(torch.sin), (torch.randn(3, 4),), **options).ok
    assert modes == [False]
    modes.clear()
    report = check(torch.compile(torch.sin, mode="reduce-overhead"), (torch.ones(3, 4),), **options)
    assert modes[:3] == [True] * 3 and [fault.kind for fault in report.faults] == ["values"]


def test_a_check_does_not_end_the_step_of_the_programs_cuda_graphs(device):
    x = torch.randn(3, 4, device=device)
    mine = torch.compile(lambda x: x.sin() * 2, mode="reduce-overhead")
    results = [mine(x) for _ in range(3)]
    step = GenerationTracker.generation
    faulty = torch.compile(lambda x: miscompiled.gain(x) + 1, mode="reduce-overhead")
    assert check(faulty, (x,), layouts="given", raise_exception=False).faults
    assert GenerationTracker.generation == step
    torch.testing.assert_close(results[-1], x.sin() * 2)  # a result that was freed would raise


def test_free_device_memory_is_what_the_driver_and_the_cache_have(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**30, 2**36))
    pools = [(0, (0, 0)), (0, (0, 1)), (1, (0, 0))]  # the second is a CUDA graph's
    sizes = {"total_size": 3 * 2**30, "active_size": 2 * 2**30}
    segments = [{"device": n, "segment_pool_id": pool, **sizes} for n, pool in pools]
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: segments)
    memory.need_room(2**30, torch.device("cuda:0"), "a copy")
    with pytest.raises(MemoryError, match=r"a copy needs 1\.5 GiB"):
        memory.need_room(3 * 2**29, torch.device("cuda:0"), "a copy")


class CudaGenerator:
    """As ATen's: setting a state or a seed marks cuDNN's dropout for a new start."""

    device = torch.device("cuda:0")

    def __init__(self, shared):
        self.shared, self.restarts_dropout = shared, False

    def manual_seed(self, seed):
        self.shared[:], self.restarts_dropout = [seed], True

    def clone_state(self):
        return CudaGenerator([*self.shared])

    def graphsafe_get_state(self):
        return CudaGenerator(self.shared)

    def graphsafe_set_state(self, other):
        self.shared = other.shared


def test_a_check_leaves_the_dropout_of_cudnns_rnns_alone(monkeypatch):
    generator = CudaGenerator(own := [7])
    monkeypatch.setattr(torch.cuda, "default_generators", (generator,))
    with state.seeded(3):
        assert generator.shared == [3]
    assert generator.shared is own and own == [7] and not generator.restarts_dropout


def test_an_rnn_with_dropout_goes_as_unwatched(device):
    def results():
        torch.manual_seed(0)
        rnn = torch.nn.LSTM(8, 8, 2, dropout=0.5).to(device)
        step = torch.compile(torch.sin)
        return [rnn(step(x))[0] for x in torch.randn(3, 4, 2, 8, device=device)]

    with strideguard.watch("raise"):
        got = results()
    torch.testing.assert_close(got, results(), rtol=0, atol=0)


def test_no_result_is_kept_alive_through_backward(device):
    alive = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            held.clear()
            alive.append(not storage.expired())
            return grad

    def backend(gm, inputs):
        return lambda x: (Probe.apply(x.sin()),)

    x = torch.randn(4, device=device, requires_grad=True)
    with strideguard.watch("raise") as watch:
        held = [torch.compile(lambda x: x.sin(), backend=backend)(x)]
        storage = StorageWeakRef(held[0].untyped_storage())
        held[0].sum().backward()
    assert alive == [False] and "(1 with backward)" in repr(watch)


def test_a_sample_that_does_not_fit_is_not_checked(device):
    x = torch.ones(1, device=device).expand(10**6, 10**6)
    report = check_op(planted.sound, (x, x), raise_exception=False, isolate=False)
    assert not report.faults and "MemoryError" in report.not_checked[0]


@pytest.fixture
def tf32(monkeypatch, device):
    if device == "cpu":
        monkeypatch.setattr(gpu, "has_tf32", lambda devices: bool(list(devices)))
    with matmul_precision("tf32"):
        yield


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_tf32_is_noticed_whether_or_not_an_op_is_split(tf32, mode, device):
    x = torch.randn(4, 4, device=device)
    for fn, is_rounded in [(torch.nn.functional.linear, True), (torch.add, False)]:
        with mode(), Observer(watch := FirstRun([x])):
            fn(x, x)
        assert watch.uses_tf32 == is_rounded


@planted.op
def squares(x: Tensor) -> Tensor:
    """On a CPU it stands in for cuBLAS, where the layout decides whether TF32 is used."""
    x = x if x.is_contiguous() or x.is_cuda else x.half().to(x.dtype)
    return x @ x


def test_the_rounding_of_tf32_is_not_blamed_on_a_kernel(tf32, device):
    sample = (torch.randn(64, 64, device=device),)
    options = {"isolate": False, "raise_exception": False, "layouts": ["permuted", "offset"]}
    assert check_op(squares, sample, **options).ok
    assert check_op(planted.wrongly_flexible, sample, **options).faults
    with matmul_precision("ieee"):
        assert check_op(squares, sample, **options).ok == (device == "cuda")


def test_gradients_are_checked_under_a_default_device(device):
    x, y = (torch.randn(3, 4, device=device, requires_grad=True) for _ in range(2))
    with torch.device("meta" if device == "cpu" else device):
        of_op = check_op(planted.sound, (x, y), layouts=["permuted"])
        of_program = check(lambda x: x.sin() * 2, (x,), layouts="given")
    assert not of_op.not_checked and not of_program.not_checked
    assert "the incoming gradient permuted" in of_op.checked


def test_run_asks_the_driver_nothing_before_the_program_does(tmp_path):
    (tmp_path / "job.py").write_text("import torch\nprint('asked', torch.asked)\n")
    program = """
        import runpy, sys, torch
        torch.asked = []
        torch._C._cuda_getDeviceCount = lambda: torch.asked.append("count") or 0
        torch.accelerator.is_available = lambda: torch.asked.append("any") or False
        sys.argv = ["strideguard", "run", "job.py"]
        runpy.run_module("strideguard", run_name="__main__")
    """
    assert "asked []" in python(program, cwd=tmp_path, check=False).stdout
