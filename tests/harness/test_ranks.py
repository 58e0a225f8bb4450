"""STRIDEGUARD_WATCH and `run`, on jobs of several processes."""

import textwrap

import pytest

from tests.support import python

START = """
import os, sys, torch, torch.distributed as dist, torch.distributed._functional_collectives as fc
from torch import nn
from tests.harness import miscompiled
torch._inductor.config.cpp.simdlen = 1
dist.init_process_group("gloo")
rank = dist.get_rank()
"""
# What strideguard.pth does once the package is installed.
AS_INSTALLED = "import strideguard\n"


def torchrun(folder, source, start=START, **variables):
    (folder / "job.py").write_text(AS_INSTALLED + start + textwrap.dedent(source))
    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    variables = {"STRIDEGUARD_WATCH": "warn", "GLOO_SOCKET_IFNAME": "lo", **variables}
    return python(*launch, "--nproc-per-node=2", "job.py", cwd=folder, **variables).stderr


def test_ddp_fsdp_and_collectives_are_compared_and_none_runs_twice(tmp_path):
    said = torchrun(
        tmp_path,
        """
        from torch.distributed.fsdp import fully_shard
        class Block(nn.Sequential):
            def forward(self, x):
                return super().forward(x).tanh()
        def layers():
            torch.manual_seed(0)
            return Block(*(Block(nn.Linear(600, 600)) for _ in range(3)))
        def ddp():
            model = nn.parallel.DistributedDataParallel(layers(), bucket_cap_mb=1)
            return model, torch.compile(model, backend="aot_eager")
        def fsdp():
            model = layers()
            for block in model:
                block.compile(backend="aot_eager")
                fully_shard(block)
            return fully_shard(model), model
        def summed(x: torch.Tensor) -> torch.Tensor:
            dist.all_reduce(x := x.clone())
            return x
        hidden = miscompiled.op("hidden", summed)
        hidden.register_autograd(lambda ctx, grad: hidden(grad))
        def by_hand():
            model = layers()[0]
            def fn(x):
                x = fc.all_reduce(x.sin(), "sum", dist.group.WORLD)
                return hidden(model(x)).cos()
            return model, torch.compile(fn)
        def trained(build):
            torch._dynamo.reset()
            model, step = build()
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            before = dist.group.WORLD._get_sequence_number_for_group()
            torch.manual_seed(rank)
            for _ in range(3):
                step(torch.randn(4, 600)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            weights = [getattr(p, "_local_tensor", p).detach() for p in model.parameters()]
            return weights, dist.group.WORLD._get_sequence_number_for_group() - before
        for build in ddp, fsdp, by_hand:
            want = trained(build)
            with strideguard.watch("raise"):
                torch.testing.assert_close(trained(build), want, rtol=0, atol=0)
        miscompiled.drop(hidden)
        before = dist.group.WORLD._get_sequence_number_for_group()
        with strideguard.watch("raise"):
            if rank == 0:
                torch.compile(lambda x: hidden(x.cos()))(torch.ones(2))
        assert dist.group.WORLD._get_sequence_number_for_group() == before
        dist.destroy_process_group()
        """,
        STRIDEGUARD_WATCH="",
    )
    lines = [line for line in said.splitlines() if line.startswith("strideguard: rank 1: 0 faults")]
    assert len(lines) == 3 and "holds a collective, which may not run twice" in said, said
    assert all("(0 with" not in line and "the graph at" not in line for line in lines), said


@pytest.mark.long
def test_a_rare_rounding_among_ranks_raises_no_alarm_and_repeats_no_collective(tmp_path):
    said = torchrun(
        tmp_path,
        """
        from tests.harness.half_models import Tipped
        def summed(x: torch.Tensor) -> torch.Tensor:
            dist.all_reduce(x := x.contiguous().clone())
            return x
        hidden = miscompiled.op("hidden", summed)
        hidden.register_autograd(lambda ctx, grad: hidden(grad))
        def then(x):
            mean = fc.all_reduce(x.detach().mean(0), "avg", dist.group.WORLD)
            return miscompiled.sound(hidden(x - mean).sin().mT)
        def trained():
            torch._dynamo.reset()
            torch.manual_seed(0)
            model = Tipped(then)
            if rank:  # no rare rounding, so the ranks' checks differ
                model.gate.data += 1
            torch.manual_seed(rank)
            step, before = torch.compile(model), dist.group.WORLD._get_sequence_number_for_group()
            for _ in range(2):
                step(torch.randint(10, (4, 16))).sin().sum().backward()
            count = dist.group.WORLD._get_sequence_number_for_group() - before
            return [parameter.grad for parameter in model.parameters()], count
        with strideguard.watch("raise"):
            watched = trained()
        torch.testing.assert_close(watched, trained(), rtol=0, atol=0)
        dist.destroy_process_group()
        """,
        STRIDEGUARD_WATCH="",
    )
    assert said.count("(2 with backward)") == 2 and "the graph at" not in said, said


TENSOR_PARALLEL = """
from contextlib import nullcontext
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tp
mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
class Block(nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op, self.norm = op, nn.LayerNorm(8)
        self.drop = nn.Dropout(0.2 if op is torch.tanh else 0)
        self.gate, self.up, self.down = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 8)
    def forward(self, x):
        y = self.norm(x)
        return x + self.drop(self.down(self.op(self.gate(y)) * self.up(y)))
def trained(op, compiles=True):
    torch._dynamo.reset()
    torch.manual_seed(0)
    model = nn.Sequential(Block(op), Block(op))
    for block in model:
        column = tp.ColwiseParallel(input_layouts=Shard(1))
        plan = {"norm": tp.SequenceParallel(), "gate": column, "up": column}
        plan["down"] = tp.RowwiseParallel(output_layouts=Shard(1))
        tp.parallelize_module(block, mesh["tp"], plan)
        if compiles:
            block.compile(fullgraph=True)
        fully_shard(block, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(rank)
    for _ in range(3):
        model(torch.randn(2, 4, 8)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [p.full_tensor().detach() for p in model.parameters()]
"""


@pytest.mark.long
def test_tensor_and_sequence_parallel_ranks_fall_back_alone_and_in_step(tmp_path):
    said = torchrun(
        tmp_path,
        """
        want = trained(torch.tanh)
        with strideguard.watch() as watch:
            torch.testing.assert_close(trained(torch.tanh), want, rtol=0, atol=0)
        assert not watch.faults and "(6 with backward)" in repr(watch)
        assert all("the Python" in text for text in watch.not_checked), watch
        with miscompiled.tanh_as_sin() if rank else nullcontext(), strideguard.watch() as watch:
            torch.testing.assert_close(trained(torch.tanh), want, rtol=1e-4, atol=1e-4)
        assert [fault.op for fault in watch.faults] == ["aten.tanh.default"] * rank, watch
        want = trained(miscompiled.wrong_backward, compiles=False)
        with strideguard.watch() as watch:
            got = trained(miscompiled.wrong_backward)
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
        assert len(watch.faults) == 1
        dist.destroy_process_group()
        """,
        START + TENSOR_PARALLEL,
        STRIDEGUARD_WATCH="",
    )
    assert "rank 1: the program gets eager's results" in said


def test_ranks_fall_back_under_ddp_and_raise_where_the_order_is_in_doubt(tmp_path):
    torchrun(
        tmp_path,
        """
        import pytest
        from strideguard.blame import diagnosis
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        class Model(nn.Sequential):
            def forward(self, x):
                for layer in self:
                    x = miscompiled.wrong_backward(layer(x)).sin()
                return x
        def grads(wrap):
            torch.manual_seed(0)
            model = Model(*(nn.Linear(600, 600) for _ in range(3)))
            step = wrap(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))
            torch.manual_seed(rank)
            step(torch.randn(4, 600)).square().mean().backward()
            return [parameter.grad for parameter in model.parameters()]
        diagnosis.SECONDS = 0
        with strideguard.watch():
            torch.testing.assert_close(grads(torch.compile), grads(lambda step: step))
        def swap(graph):
            all_reduce = torch.ops._c10d_functional.all_reduce.default
            first, second = graph.find_nodes(op="call_function", target=all_reduce)
            first.prepend(second)
        def fn(a, b):
            a, b = (fc.all_reduce(each, "sum", dist.group.WORLD) for each in (a, b))
            return miscompiled.gain(a * b)
        step = torch.compile(fn, options={"post_grad_custom_post_pass": swap})
        with strideguard.watch(), pytest.raises(strideguard.LayoutError, match="ranks' order"):
            step(torch.ones(2), torch.zeros(2) + 5)
        x = distribute_tensor(torch.randn(4, 4), init_device_mesh("cpu", (2,)), [Shard(1)])
        before = dist.group.WORLD._get_sequence_number_for_group()
        if rank:
            report = strideguard.check(lambda x: x.softmax(1) * 2, (x,))
            assert "stand-ins" in report.not_checked[0]
        assert dist.group.WORLD._get_sequence_number_for_group() == before
        dist.destroy_process_group()
        """,
        STRIDEGUARD_WATCH="",
    )


def test_a_fault_names_its_rank_and_is_told_in_full_once(tmp_path):
    said = torchrun(
        tmp_path,
        """
        if rank == 1:
            miscompiled.drop(miscompiled.sound)
        torch.compiler.config.force_disable_caches = True
        torch.compile(lambda x: miscompiled.sound(x.sin()) + 1)(torch.ones(4))
        dist.barrier()
        miscompiled.wrong_fake(torch.ones(3, 4).t())
        dist.barrier()
        dist.destroy_process_group()
        """,
    )
    assert "rank 1: the guilty op is miscompiled.sound.default, at " in said
    assert "rank 0: a fault in the graph" not in said
    assert said.count("a fault in the op") == said.count("the same fault as on another rank") == 1
    assert "rank 0: 1 fault; checked" in said and "rank 1: 2 faults; checked" in said
    assert "nothing was checked" not in said


@pytest.mark.parametrize("method", [pytest.param("spawn", marks=pytest.mark.slow), "fork"])
def test_run_hears_of_the_faults_of_workers_once(method, tmp_path):
    source = f"""
        import multiprocessing, strideguard, torch
        from tests.harness import miscompiled
        def work():
            miscompiled.wrong_fake(torch.ones(3, 4).t())
        if __name__ == "__main__":
            workers = [multiprocessing.get_context("{method}").Process(target=work) for _ in "ab"]
            [worker.start() for worker in workers]
            [worker.join() for worker in workers]
        """
    (tmp_path / "job.py").write_text(textwrap.dedent(source))
    done = python("-m", "strideguard", "run", "job.py", cwd=tmp_path, check=False)
    assert done.returncode == 1 and done.stderr.count("a fault in the op") == 1, done.stderr
    assert done.stderr.splitlines()[-1].startswith("1 fault; checked 2 calls")


def test_a_mistyped_value_lists_the_valid_ones_and_a_watch_imports_no_compiler():
    source = (
        "import strideguard, sys, torch\nassert not {'sympy', 'torch._dynamo'} & {*sys.modules}"
    )
    assert python(source, STRIDEGUARD_WATCH="rase").stderr.splitlines()[-2:] == [
        "strideguard: STRIDEGUARD_WATCH is 'rase', and is taken as fallback. "
        "Valid values: fallback, warn, raise, off",
        "strideguard: nothing was checked: no graph was compiled and called, "
        "and no custom op was called",
    ]
