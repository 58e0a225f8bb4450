"""A rounding that tips an index, a mask, a count or a quantised value is no fault."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import lowering

import strideguard
from strideguard import LayoutError
from strideguard.blame import diagnosis
from tests.harness import miscompiled
from tests.harness.half_models import Block, rounded_up

barely = miscompiled.drop(miscompiled.op("barely", torch.clone), lambda x: lowering.mul(x, 1.002))
JUMPS = {
    "mask": lambda y: y > 0.5,
    "count": lambda y: (y > 0.5).sum(),
    "index": lambda y: torch.stack([torch.full_like(y, 0.5), y]).argmax(0),
    "quantised": lambda y: (y * 16).ceil() / 16,
}


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(diagnosis, "SECONDS", 0)


@pytest.fixture
def near_a_tie(device):
    """Compiled, twice its first value is just above a half."""
    return torch.cat([torch.tensor([0.25]), torch.rand(199) / 2]).to(device)


@pytest.mark.parametrize("name", JUMPS)
def test_a_tipped_float32_value_passes_and_a_wrong_one_does_not(name, near_a_tie, capsys):
    def fn(x, op=rounded_up):
        return JUMPS[name](op(x))

    with strideguard.watch("raise"):
        assert not torch.equal(torch.compile(fn)(near_a_tie), fn(near_a_tie))
    assert "none was skipped" in capsys.readouterr().err
    with pytest.raises(LayoutError, match="values"), strideguard.watch("raise"):
        torch.compile(fn)(near_a_tie, miscompiled.slightly)


def test_check_tips_the_parameters_of_a_model_whose_inputs_are_integers(near_a_tie):
    table = nn.Embedding.from_pretrained(near_a_tie[:, None], freeze=False)
    tokens = torch.arange(200, device=near_a_tie.device)
    assert strideguard.check(lambda i: rounded_up(table(i).detach()) > 0.5, (tokens,)).ok


def test_a_smooth_program_gains_no_tolerance_however_sensitive(near_a_tie):
    with pytest.raises(LayoutError, match="values"), strideguard.watch("raise"):
        torch.compile(lambda x: barely((x * 1024).sin()))(near_a_tie)


@pytest.mark.parametrize("result", [lambda y: y[y > 0.5], lambda y: (y > 0.5).sum().item()])
def test_a_size_that_tips_is_named_as_not_checked(result, near_a_tie):
    def checked(op, x):
        options = {"layouts": "given", "raise_exception": False}
        return strideguard.check(lambda x: result(op(x)), (x,), **options)

    report = checked(rounded_up, near_a_tie)
    assert not report.faults and "changes with rounding" in report.not_checked[0]
    assert checked(miscompiled.gain, near_a_tie).faults


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_router_under_autocast(is_sound, device, capsys):
    block, gate = Block().to(device), nn.Linear(96, 8).to(device)

    @torch.compile
    @torch.autocast(device, torch.bfloat16)
    def route(x):
        scores = gate(block(x)).float()
        experts = (scores if is_sound else scores - miscompiled.gain(scores) * 0.75).topk(2).indices
        counts = F.one_hot(experts, 8).sum((0, 1, 2))
        return experts, counts, experts.flatten().argsort(stable=True), scores.argmax(-1)[0]

    with strideguard.watch("warn"), torch.no_grad():
        for _ in range(3):
            route(torch.randn(16, 32, 96, device=device))
    said = capsys.readouterr().err
    assert "none was skipped" in said and ("0 faults" in said) == is_sound
