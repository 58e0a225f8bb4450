"""A rare rounding is told from a fault by running compiled code again, unseen by the job."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import cudagraph_trees
from torch.utils.checkpoint import checkpoint

import strideguard
from strideguard import LayoutError
from strideguard.blame import diagnosis
from strideguard.process import gpu
from strideguard.tensors.copies import copied
from tests.harness import miscompiled
from tests.harness.half_models import Block, Tipped
from tests.support import skips_a_graph

REPLAYED = {"mode": "reduce-overhead"}
ticks = []
tick = miscompiled.op("ticks", lambda x: ticks.append(1) or x.clone())
tick.register_effect(torch.library.EffectType.ORDERED)
tick.register_autograd(lambda ctx, grad: tick(grad))


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    torch._dynamo.reset()
    torch.manual_seed(0)
    monkeypatch.setattr(diagnosis, "SECONDS", 0)
    with torch._inductor.config.patch(
        fx_graph_cache=False
    ):  # so backward compiles as it first runs
        yield


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("options", "then"),
    [({}, torch.clone), ({"dynamic": True}, torch.clone), (REPLAYED, torch.clone), ({}, tick)],
    ids=["static", "dynamic", "cuda_graphs", "effects"],
)
def test_a_rare_rounding_raises_no_alarm_and_the_job_goes_as_unwatched(
    options, then, device, capsys
):
    model, tokens = Tipped(then).to(device), torch.arange(10, device=device).view(2, 5)

    def step():
        torch.manual_seed(3)
        torch._dynamo.reset()
        ticks.clear()
        result = torch.compile(model, **options)(tokens)
        grads = torch.autograd.grad(result, [*model.parameters()], result.detach().sin())
        return copied((result, *grads)), torch.rand(4, device=device), len(ticks)

    with strideguard.watch("raise"):
        watched = step()
    said = capsys.readouterr().err
    assert "(1 with backward)" in said and not skips_a_graph(said)
    assert watched[0][0].std() > 1.9 * model(tokens).std()
    torch.testing.assert_close(watched, step(), atol=0, rtol=0)


@pytest.mark.parametrize("config", [{}, {"triton.cudagraphs": True}], ids=["plain", "cuda_graphs"])
def test_a_rare_rounding_passes_a_check(config, device):
    model, tokens = Tipped().to(device).eval(), torch.arange(10, device=device)
    before = [(p.data_ptr(), p.clone()) for p in model.parameters()]
    assert strideguard.check(model, (tokens,), layouts="given", config=config).ok
    for parameter, (address, values) in zip(model.parameters(), before, strict=True):
        assert parameter.data_ptr() == address and torch.equal(parameter, values)


@pytest.mark.parametrize(
    "then",
    [
        miscompiled.slightly,
        lambda x: tick(miscompiled.slightly(x)),
        lambda x: miscompiled.slightly(tick(x)),
    ],
    ids=["alone", "before_an_effect", "after_an_effect"],
)
def test_a_rare_rounding_hides_no_fault(then, device):
    model = Tipped(then).to(device).eval()
    tokens = torch.arange(10, device=device)
    with pytest.raises(LayoutError, match="values"), strideguard.watch("raise"):
        torch.compile(model)(tokens)


@pytest.mark.parametrize(
    ("name", "first", "runs_again"),
    [
        ("aot_eager", torch.clone, True),
        ("aot_eager", tick, True),
        ("cudagraphs", torch.clone, False),
        ("aot_eager", lambda x: checkpoint(torch.sin, x, use_reentrant=False), True),
        ("aot_eager", lambda x: checkpoint(F.dropout, x, use_reentrant=False), False),
    ],
    ids=["plain", "effects", "other_backend", "checkpoint", "random_checkpoint"],
)
def test_a_fault_that_does_not_come_again_is_no_rare_rounding(name, first, runs_again, device):
    block, x, calls = Block().to(device), torch.randn(4, 16, 96, device=device), []

    def wrong_at_first(gm, _):
        def run(*args):
            calls.append(args)
            return [result * (1.5 if len(calls) == 1 else 1) for result in gm(*args)]

        return run

    wrong_at_first.__name__ = name

    @torch.compile(backend=wrong_at_first)
    def fn(x):
        with torch.autocast(device, torch.bfloat16):
            return block(x), first(x)

    with pytest.raises(LayoutError, match="values"), strideguard.watch("raise"), torch.no_grad():
        fn(x)
    assert (len(calls) > 1) == runs_again


@pytest.fixture
def replays(monkeypatch):
    """A stand-in for recording a CUDA graph, whose replays all write to the same results."""
    made = []

    def record(model, inputs, *_, **__):
        results = model(inputs)

        def replay(inputs):
            made.append(threading.get_ident())
            for result, new in zip(results, model(inputs), strict=True):
                result.data.copy_(new)
            return results

        return replay, results

    monkeypatch.setattr(cudagraph_trees, "cudagraphify", record)
    return made


def as_a_cuda_graph(model):
    return cudagraph_trees.cudagraphify_impl(model, [], (), is_backward=False, is_inference=True)


@pytest.mark.parametrize("is_aligned", [True, False])
def test_a_retrial_goes_around_the_jobs_cuda_graph(is_aligned, replays, capsys):
    def inductor(gm, inputs):
        compiled = torch._inductor.compile(gm, inputs)
        graph = as_a_cuda_graph(lambda args: compiled(*args))
        return lambda *args: graph(list(args))

    model, tokens = Tipped().eval(), torch.arange(10)[2 if is_aligned else 1 :]
    with torch.no_grad(), strideguard.watch("warn"):
        result = torch.compile(model, backend=inductor)(tokens)
    assert ("a fault in the graph" not in capsys.readouterr().err) == is_aligned
    with torch.no_grad():
        assert not replays and torch.equal(result, torch.compile(model)(tokens))


def test_another_threads_cuda_graph_still_replays(replays):
    graph = as_a_cuda_graph(lambda args: [args[0] * 2])
    graph([torch.ones(2)])
    with gpu.without_cuda_graphs([]):
        graph([torch.ones(2)])
        other = threading.Thread(target=graph, args=([torch.ones(2)],))
        other.start()
        other.join()
    assert replays == [other.ident]
