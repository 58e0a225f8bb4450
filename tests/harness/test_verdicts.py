"""No false alarm, nothing passed over in silence, and no cure that was not tried."""

import pytest
import torch
from torch import nn

import strideguard
from strideguard import LayoutError, check, check_op
from strideguard.blame import cures
from strideguard.compare import fakes
from strideguard.compare.compare import compare
from strideguard.patches._infra.demo import rand
from strideguard.process.errors import Unchecked
from strideguard.replay.function import FunctionRunner, Program
from tests.harness import miscompiled, planted

ONCE = {"layouts": "given", "raise_exception": False}


def test_being_nearer_to_float64_than_eager_is_no_fault(device):
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)).to(device)
    with torch.autocast(device, torch.bfloat16):
        report = check(model, (rand(device, 8, 64, 16),), **ONCE)
    assert report.ok and not report.not_checked, report


def test_a_result_that_is_no_tensor_is_compared_or_named(device):
    opaque = object()

    def fn(x):
        return x + 1, torch.compiler.is_compiling(), opaque

    report = check(fn, (rand(device, 3),), **ONCE)
    assert [fault.message for fault in report.faults] == ["output[1] is True, in eager False"]
    assert "output[2], whose type is object" in report.not_checked
    (fault,) = check_op(
        lambda x: (x + 1, x.stride(1)), (rand(device, 3, 4),), **ONCE | {"layouts": "permuted"}
    ).faults
    assert fault.message == "result[1] is 3, in the contiguous run 1"


def test_one_tensor_is_not_taken_for_a_tensor_and_its_view():
    program = Program(lambda x: ((y := x + 1), y.view(-1)), ((torch.ones(3),), {}))
    got = program.run(lambda x: (x + 1,) * 2)
    (fault,) = compare(FunctionRunner(program), program.eager(), got).faults
    assert fault.message == "output[1] is the very tensor output[0], and in eager a view of it"


def test_attentions_dropout_hides_no_fault(device):
    def fn(x):
        return miscompiled.gain(nn.functional.scaled_dot_product_attention(x, x, x, None, 0.2))

    (fault,) = check(fn, (rand(device, 2, 2, 4, 8),), **ONCE).faults
    assert fault.op == "miscompiled.gain.default"


def test_a_namespace_that_starts_like_one_of_torchs_is_the_users():
    @torch.library.custom_op("primer::scale", mutates_args=())
    def scale(x: torch.Tensor) -> torch.Tensor:
        return x.contiguous() * 2

    scale.register_fake(torch.empty_like)
    (fault,) = check(lambda x: scale(x) + 1, (torch.ones(3, 4).t(),), **ONCE).faults
    assert (fault.kind, fault.op) == ("fake", "primer.scale.default")


def test_a_comparison_that_raises_is_not_counted_as_made(monkeypatch):
    def broken(*args, **kwargs):
        raise RuntimeError("ours")

    monkeypatch.setattr(fakes, "first_difference", broken)
    report = check(lambda x: miscompiled.sound(x) + 1, (torch.ones(3, 4),), **ONCE)
    (text,) = report.not_checked
    assert "miscompiled.sound" in text and "ours" in text and "memory" not in text


def test_a_cure_of_a_fake_is_claimed_only_if_it_was_tried_and_worked(monkeypatch):
    def cure(op, patches=True):
        (fault,) = check(
            lambda x: op(x) + 1, (rand("cpu", 4, 6).t(),), patches=patches, **ONCE
        ).faults
        return fault.cured_by

    def unchecked(*_):
        raise Unchecked("no room")

    broadcasts = miscompiled.op(
        "broadcasts", miscompiled.double, lambda x: x.new_empty_strided(x.shape, (0, 1))
    )
    assert cure(planted.fake_follows_input) == "ops.wrong_fake"
    assert cure(planted.fake_follows_input, patches=False) == "ops.wrong_fake"
    assert cure(broadcasts) is None
    monkeypatch.setattr(cures, "trial", unchecked)
    assert cure(planted.fake_follows_input, patches=False) is None


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_a_repro_is_as_small_as_its_sample(dtype):
    sample = torch.arange(2_000_000).to(dtype).view(1000, -1)[500:504, 7:10]
    report = check_op(miscompiled.wrong_fake, (sample,), raise_exception=False)
    assert len(report.faults[0].repro) < 3000


def is_seen_by_both(fn, *args):
    assert check(fn, args, **ONCE).faults
    torch._dynamo.reset()
    with pytest.raises(LayoutError, match="values"), strideguard.watch("raise"):
        torch.compile(fn)(*args)


@pytest.mark.short
def test_a_mask_hides_no_fault(device):
    mask = torch.ones(6, 6, dtype=torch.bool, device=device).triu(1)
    is_seen_by_both(lambda x: miscompiled.gain(x).masked_fill(mask, -1e9), rand(device, 6, 6))


@pytest.mark.short
def test_random_numbers_hide_no_fault_however_large(device):
    is_seen_by_both(lambda x: miscompiled.slightly(x) + torch.randn_like(x), rand(device, 4, 6))


def test_a_result_with_other_random_numbers_is_not_ok(device):
    def fn(x):
        noise = (
            torch.randn(2, *x.shape, device=device)[1]
            if torch.compiler.is_compiling()
            else torch.randn_like(x)
        )
        return x + noise

    report = check(fn, (rand(device, 4, 6),), **ONCE)
    assert not report.ok and not report.faults and "is random" in report.not_checked[0]


def test_a_nan_among_the_inputs_hides_no_fault(device):
    x = rand(device, 4, 6).index_fill(0, torch.tensor([1], device=device), torch.nan)
    is_seen_by_both(lambda x: miscompiled.gain(x.sin()), x)
    assert check(lambda x: x.softmax(-1).bfloat16().sin() * 3, (x,), **ONCE).ok


def test_one_op_that_is_wrong_at_two_lines_is_two_findings(device, capsys):
    def one(x):
        return miscompiled.gain(x.sin())

    def other(x):
        return miscompiled.gain(x.cos())

    with strideguard.watch("warn"):
        torch.compile(one)(rand(device, 4)), torch.compile(other)(rand(device, 4))
    assert "2 faults" in capsys.readouterr().err
