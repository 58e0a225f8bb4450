"""Memory that was never written, and overflows, raise no alarm and hide no fault."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch._inductor import lowering

import strideguard
from strideguard import LayoutError
from strideguard.blame import diagnosis
from strideguard.replay import effects, graph_info
from tests.harness import miscompiled
from tests.support import skips_a_graph


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(diagnosis, "SECONDS", 0)


def with_other_memory(gm, _):
    """A backend that leaves sevens where eager leaves what it finds."""
    for node in gm.graph.find_nodes(op="call_function", target=torch.empty_like):
        node.target, node.args = torch.full_like, (*node.args, 7)
    gm.recompile()
    return gm


@pytest.fixture
def same_memory():
    """Each run in eager finds the same, as it mostly does."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for key in "CPU", "CUDA":
            library.impl("empty_like", lambda x, **how: x.new_ones(x.shape), key)
        yield


def half_written(x):
    cache = torch.empty_like(x)
    cache[:2] = x[:2].sin()
    return cache


def test_a_result_that_is_partly_unwritten_is_named_as_not_checked(same_memory, device, capsys):
    x = torch.randn(4, 8, device=device)
    with strideguard.watch("raise"):
        torch.compile(half_written, backend=with_other_memory)(x)
    assert "not checked: the graph at" in capsys.readouterr().err
    report = strideguard.check(half_written, (x,), layouts="given", raise_exception=False)
    assert not report.faults and "output" in report.not_checked[0]


def test_an_unwritten_result_hides_no_fault_beside_it(device):
    def fn(x):
        return half_written(x), torch.empty_like(x).copy_(miscompiled.gain(x))

    with pytest.raises(LayoutError, match=r"output\[1\]"), strideguard.watch("raise"):
        torch.compile(fn)(torch.randn(4, 8, device=device))


@torch.library.custom_op("junk::sine_into", mutates_args=["out", "count"])
def sine_into(x: Tensor, out: Tensor, count: Tensor) -> None:
    """It fills buffers, as flash attention's backward does."""
    out.copy_(x.sin())
    count.fill_(3)


@pytest.mark.parametrize("first", [torch.cos, miscompiled.gain], ids=["sound", "miscompiled"])
def test_among_ranks_an_ops_buffers_are_compared_where_they_are_written(
    first, device, monkeypatch, capsys
):
    for module in effects, graph_info:
        monkeypatch.setattr(module, "ranks", SimpleNamespace(has_peers=lambda: True))

    def fn(x):
        for _ in range(3):
            out, count = torch.empty_like(x), torch.empty_like(x, dtype=torch.int32)
            out[0] = first(x[0])
            sine_into(x, out, count)
            x = out * count
        return x

    backend = with_other_memory if first is torch.cos else "inductor"
    with strideguard.watch("warn"):
        torch.compile(fn, backend=backend)(torch.randn(4, 8, device=device))
    said = capsys.readouterr().err
    told = (
        "0 faults" if first is torch.cos else "the out of junk::sine_into (call 1) differs in 8 of"
    )
    assert told in said and not skips_a_graph(said)


def test_junk_inputs_raise_no_alarm_and_spend_no_check(device, capsys):
    fn = torch.compile(lambda x, c: F.layer_norm(x, (32,)).relu() + c * miscompiled.gain(c))
    junk = torch.randint(256, (64, 128), dtype=torch.uint8, device=device).view(torch.float32)
    zero = torch.zeros((), device=device)
    with strideguard.watch("raise"):
        for _ in range(3):
            fn(junk, zero)
        with pytest.raises(LayoutError, match="values"):
            fn(torch.randn_like(junk), zero + 1)
    assert "huge numbers among the inputs spoil the results" in capsys.readouterr().err


@pytest.mark.parametrize("junk", [torch.nan, 1e30, -torch.inf])
def test_junk_that_is_masked_hides_no_fault(junk, device):
    cache = torch.randn(4, 8, device=device).index_fill(0, torch.tensor([3], device=device), junk)
    with pytest.raises(LayoutError, match="values"), strideguard.watch("raise"):
        torch.compile(lambda cache: miscompiled.gain(cache[:3]) + 1)(cache)


def test_steps_that_overflow_float16_are_not_counted_as_checked(device, capsys):
    fn = torch.compile(lambda x: miscompiled.wrong_backward(x.half().sin()).float().sum())
    x = torch.randn(4, 8, device=device, requires_grad=True)
    with strideguard.watch("raise"):
        for _ in range(5):
            (fn(x) * 2**17).backward()
        with pytest.raises(LayoutError, match="gradient"):
            fn(x).backward()
    said = capsys.readouterr().err
    assert "6 calls of compiled graphs (1 with backward)" in said and "overflow float16" in said


def test_gradients_that_only_compiled_code_makes_infinite_are_a_fault(device):
    infinite = miscompiled.drop(
        miscompiled.op("infinite", torch.clone), lambda x: lowering.mul(x, 1e30)
    )
    passes = miscompiled.op("infinite_backward", torch.clone)
    passes.register_autograd(lambda ctx, grad: infinite(grad))
    x = torch.randn(4, 8, device=device, dtype=torch.half, requires_grad=True)
    with pytest.raises(LayoutError, match="gradient"), strideguard.watch("raise"):
        torch.compile(lambda x: passes(x.sin()))(x).backward(torch.ones_like(x))
