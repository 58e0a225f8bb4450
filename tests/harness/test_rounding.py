"""Rounding is told from a fault, by runs that are as fast as eager's own."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import strideguard
from strideguard import LayoutError
from strideguard.blame import diagnosis
from strideguard.graphs.fused import fused
from strideguard.patches._infra.demo import rand
from strideguard.replay import graph
from strideguard.replay.function import Program
from strideguard.tensors.variation import PLAIN, Variation
from tests.harness import miscompiled
from tests.harness.half_models import Block
from tests.support import skips_a_graph

slightly_wrong_backward = miscompiled.op("slightly_wrong_backward", miscompiled.double)
slightly_wrong_backward.register_autograd(lambda ctx, grad: miscompiled.slightly(grad))


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    torch._dynamo.reset()
    torch.manual_seed(0)
    monkeypatch.setattr(diagnosis, "SECONDS", 0)


@pytest.fixture
def variations(monkeypatch):
    made, run = [], graph.Reference.run

    def counted(self, vary=PLAIN, *args, **how):
        made.append(vary)
        return run(self, vary, *args, **how)

    monkeypatch.setattr(graph.Reference, "run", counted)
    return made


@pytest.mark.parametrize("how", ["float32", "autocast", "bfloat16", "checkpoint"])
def test_a_sound_training_step_needs_no_run_in_a_wider_type(how, device, variations, capsys):
    dtype = torch.bfloat16 if how == "bfloat16" else torch.float32
    block, x = Block().to(device, dtype), torch.randn(4, 16, 96, device=device, dtype=dtype)

    def fn(x):
        return checkpoint(block, x, use_reentrant=False) if how == "checkpoint" else block(x)

    with strideguard.watch("raise"):
        with torch.autocast(device, torch.bfloat16, enabled=how in ("autocast", "checkpoint")):
            result = torch.compile(fn)(x)
        result.backward(torch.randn_like(result))
    assert "(1 with backward); none was skipped" in capsys.readouterr().err
    assert set(variations) > {PLAIN} and not any(vary.widen for vary in variations)


def test_a_further_run_computes_only_the_gradients_in_doubt(device, monkeypatch):
    computed, gradients_of = [], graph.gradients_of

    def counted(found, like):
        computed.append(list(found))
        return gradients_of(found, like)

    monkeypatch.setattr(graph, "gradients_of", counted)
    sound, wrong = (nn.Parameter(torch.randn(8, 16, device=device)) for _ in range(2))
    fn = torch.compile(lambda: sound.sin() + slightly_wrong_backward(wrong.sin()))
    with pytest.raises(LayoutError, match="gradient of wrong"), strideguard.watch("raise"):
        fn().sum().backward()
    assert computed[1:] and [each for each in computed if each != ["wrong"]] == [["sound", "wrong"]]


def test_rounding_is_proved_once_and_a_later_fault_is_still_found(device, variations):
    fn = torch.compile(
        lambda x, c: (x.sin() * x + x).tanh().float() + c * miscompiled.gain(x.float())
    )
    x, zero = rand(device, 64, 64).bfloat16(), torch.zeros((), device=device)
    with strideguard.watch("raise"):
        fn(x, zero), fn(-x, zero)
        assert [vary.widen for vary in variations] == [None, torch.float32, None]
        with pytest.raises(LayoutError, match="values"):
            fn(x, zero + 0.05)


@pytest.mark.long
def test_a_gradient_that_is_a_tenth_off_is_found_under_autocast(device):
    block, x = Block().to(device), torch.randn(4, 16, 96, device=device)

    def fn(x):
        with torch.autocast(device, torch.bfloat16):
            return slightly_wrong_backward(block(x))

    with strideguard.watch("raise"):
        result = torch.compile(fn)(x)
        with pytest.raises(LayoutError, match="gradient"):
            result.backward(torch.randn_like(result))
    assert not strideguard.check(fn, (x,), layouts="given", raise_exception=False).ok


def test_a_tiny_gradient_is_not_taken_for_terms_that_cancel(device):
    large, tiny = (nn.Parameter(torch.randn(8, 16, device=device)) for _ in range(2))
    fn = torch.compile(lambda: large.sin() + 1e-9 * slightly_wrong_backward(tiny.sin()))
    with pytest.raises(LayoutError, match="gradient of tiny"), strideguard.watch("raise"):
        fn().sum().backward()


def graph_of(fn, *args):
    graphs = []
    torch.compile(fn, backend=lambda gm, _: graphs.append(gm) or gm, fullgraph=True)(*args)
    return graphs[0]


def test_the_fused_graph_keeps_masks_views_and_writes_and_leaves_its_inputs(device):
    def fn(x, weight):
        y = (x @ torch.einsum("ij->ji", weight)).tanh() * 3
        z = y + 1
        F.dropout(z, 0.5, training=False)[0].zero_()
        y = F.dropout(y, 0.5, training=False)
        return (F.dropout(z * y, 0.5).sin() * 3,)

    args = [torch.randn(32, 32, device=device).bfloat16() / 4 for _ in range(2)]
    before, gm = [arg.clone() for arg in args], graph_of(fn, *args)
    results = []
    for each in (gm, fused(gm, 1)):
        torch.manual_seed(1)
        results += each(*args)
    assert not torch.equal(*results)
    torch.testing.assert_close(*results, atol=1, rtol=0)
    assert (results[0] - results[1]).abs().mean() < 0.02
    assert all(map(torch.equal, args, before))


def test_a_check_varies_the_parameters_of_a_model_whose_inputs_are_integers(device):
    model = nn.Sequential(nn.Embedding(10, 96), Block()).to(device)
    before = [parameter.clone() for parameter in model.parameters()]
    program = Program(
        torch.autocast(device, torch.bfloat16)(model), ((torch.arange(10, device=device),), {})
    )
    kinds = [PLAIN, Variation(perturb=0.004), Variation(torch.float32)]
    kinds += [Variation(fused=True, seed=seed) for seed in range(2)]
    first, *others = (program.eager(vary=vary).outputs["output"].float() for vary in kinds)
    distances = {float((other - first).abs().mean()) for other in others}
    assert len(distances) == 4 and all(0 < distance < 0.02 for distance in distances)
    assert all(map(torch.equal, model.parameters(), before))


def test_a_graph_without_a_tensor_is_no_failed_check(device, capsys):
    @torch.compiler.disable
    def outside(x):
        return x.sin()

    def fn(x):
        with torch.autocast(device, torch.bfloat16):
            return outside(x + 1)

    with strideguard.watch("raise"):
        torch.compile(fn)(torch.ones(3, device=device))
    assert not skips_a_graph(capsys.readouterr().err)
