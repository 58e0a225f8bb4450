"""Rounding is told from a fault, by runs that are as fast as eager's own."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import lowering
from torch.utils.checkpoint import checkpoint

import strideguard
from strideguard import LayoutError
from strideguard.harness.core.copies import PLAIN, Variation
from strideguard.harness.core.judge import Judge
from strideguard.harness.core.program import Program
from strideguard.harness.core.runs import Run
from strideguard.harness.session import inquiry, reference
from strideguard.harness.session.fused import fused
from strideguard.patches._infra.demo import rand
from tests.harness import miscompiled

slightly_wrong_backward = miscompiled.op("slightly_wrong_backward", miscompiled.double)
slightly_wrong_backward.register_autograd(lambda ctx, grad: miscompiled.slightly(grad))
rounded_up = miscompiled.op("rounded_up", miscompiled.double)
miscompiled.drop(rounded_up, lambda x: lowering.mul(x, 2 + 2**-21))
tick = miscompiled.op("ticks", torch.clone)
tick.register_effect(torch.library.EffectType.ORDERED)


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    torch._dynamo.reset()
    torch.manual_seed(0)
    monkeypatch.setattr(inquiry, "SECONDS", 0)


@pytest.fixture
def variations(monkeypatch):
    made, run = [], reference.Reference.run

    def counted(self, vary=PLAIN, **how):
        made.append(vary)
        return run(self, vary, **how)

    monkeypatch.setattr(reference.Reference, "run", counted)
    return made


class Block(nn.Module):
    """The true gradient of its key's bias is 0."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(96, 96) for _ in range(3))
        self.norm = nn.LayerNorm(96)

    def forward(self, x):
        weights = (self.query(x) @ self.key(x).mT / 10).softmax(-1)
        y = weights @ self.value(x)
        return self.norm(x + y * y.sigmoid())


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
    computed, gradients_of = [], reference.gradients_of

    def counted(found, like):
        computed.append(list(found))
        return gradients_of(found, like)

    monkeypatch.setattr(reference, "gradients_of", counted)
    sound, wrong = (nn.Parameter(torch.randn(8, 16, device=device)) for _ in range(2))
    fn = torch.compile(lambda: sound.sin() + slightly_wrong_backward(wrong.sin()))
    with pytest.raises(LayoutError, match="gradient of wrong"), strideguard.watch("raise"):
        fn().sum().backward()
    first, *further, _ = computed  # the last one looks for what is random
    assert first == ["sound", "wrong"] and further and all(each == ["wrong"] for each in further)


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


@pytest.mark.parametrize(("spreads", "passes"), [([1, 1, 4], True), ([1], False)])
def test_one_lucky_sample_of_the_rounding_raises_no_alarm(spreads, passes):
    key, want = ("gradient", "it"), torch.randn(1000)

    def off_by(thousandths):
        return Run({key: want + torch.randn(1000) * thousandths / 1000})

    def rerun(vary):
        return off_by(spreads[vary.seed % len(spreads)] if vary.fused else 1)

    judge = Judge(rerun, [torch.bfloat16], uses_tf32=False, scale=1)
    assert passes == (not list(judge.differences(Run({key: want}), off_by(6))))


@pytest.mark.parametrize(("shaken", "passes"), [(1, True), (1.8, False)])
def test_a_small_fault_does_not_pass_by_the_luck_of_a_retrial(shaken, passes):
    key, want, noise = ("gradient", "it"), torch.randn(1000), torch.randn(1000) / 1000

    def off_by(times):
        return Run({key: want + noise * times})

    def retry(vary):
        return off_by(shaken if vary.shake > 1e-6 else 3)

    judge = Judge(lambda vary: off_by(vary.fused), [torch.bfloat16], False, scale=1, retry=retry)
    assert passes == (not list(judge.differences(off_by(0), off_by(3))))


@pytest.mark.parametrize(("factor", "passes"), [(1.008, True), (1.03, False)])
def test_a_few_gradients_that_eager_rounded_to_a_half_have_its_tolerance(factor, passes):
    key, bias = ("gradient", "bias"), torch.tensor([0.3, -0.3]).bfloat16().float()
    want = Run({key: bias})
    judge = Judge(lambda _: want, [torch.bfloat16], uses_tf32=False, scale=1)
    assert passes == (not list(judge.differences(want, Run({key: bias * factor}))))


class Tipped(nn.Module):
    """Compiled, the last bit of its gate falls the other way, which doubles the result."""

    def __init__(self, then=lambda x: x):
        super().__init__()
        self.embedding, self.block, self.then = nn.Embedding(10, 96), Block(), then
        self.gate = nn.Parameter(torch.tensor([0.25]))

    def forward(self, tokens):
        gate = rounded_up(self.gate.detach())
        with torch.autocast(tokens.device.type, torch.bfloat16):
            y = self.block(F.dropout(self.embedding(tokens), 0.1, self.training))
        return self.then(y * (1 + ((gate > 0.5) & (gate < 0.500001))) + 0 * self.gate)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_rare_rounding_raises_no_alarm_and_the_job_goes_as_unwatched(dynamic, device, capsys):
    model, tokens = Tipped().to(device), torch.arange(10, device=device).repeat(2, 2)

    def step():
        torch.manual_seed(3)
        torch._dynamo.reset()
        result = torch.compile(model, dynamic=dynamic)(tokens)
        grads = torch.autograd.grad(result, [*model.parameters()], result.detach().sin())
        return result, *grads, torch.rand(4, device=device)

    with strideguard.watch("raise"):
        watched = step()
    assert "(1 with backward); none was skipped" in capsys.readouterr().err
    assert watched[0].std() > 1.9 * model(tokens).std()
    torch.testing.assert_close(watched, step(), atol=0, rtol=0)


def test_a_rare_rounding_passes_a_check(device):
    model, tokens = Tipped().to(device).eval(), torch.arange(10, device=device)
    before = [(p.data_ptr(), p.clone()) for p in model.parameters()]
    assert strideguard.check(model, (tokens,), layouts="given").ok
    for parameter, (address, values) in zip(model.parameters(), before, strict=True):
        assert parameter.data_ptr() == address and torch.equal(parameter, values)


def test_a_rare_rounding_hides_no_fault(device):
    model = Tipped(miscompiled.slightly).to(device).eval()
    tokens = torch.arange(10, device=device)
    with pytest.raises(LayoutError, match="values"), strideguard.watch("raise"):
        torch.compile(model)(tokens)


@pytest.mark.parametrize(
    ("name", "has_effects", "runs_again"),
    [("aot_eager", False, True), ("aot_eager", True, False), ("cudagraphs", False, False)],
)
def test_a_fault_that_does_not_come_again_is_no_rare_rounding(
    name, has_effects, runs_again, device
):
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
            return block(tick(x) if has_effects else x)

    with pytest.raises(LayoutError, match="values"), strideguard.watch("raise"), torch.no_grad():
        fn(x)
    assert (len(calls) > 1) == runs_again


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
    for graph in (gm, fused(gm, 1)):
        torch.manual_seed(1)
        results += graph(*args)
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
    kinds = [PLAIN, Variation(shake=0.004), Variation(torch.float32)]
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
    assert "none was skipped" in capsys.readouterr().err
