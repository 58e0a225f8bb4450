"""Programs that enter `inference_mode` themselves."""

import pytest
import torch
from torch import nn

from strideguard.activation.selection import DEFAULT
from strideguard.blame.trial import trial
from strideguard.patches._infra.demo import rand
from strideguard.replay.setting import Setting
from tests.support import as_eager, keeps_its_code


def cache_step(x):
    with torch.inference_mode():
        x[1] = x[0] * 2
        return x.sum(0)


def view_after_an_update(x):
    with torch.inference_mode():
        x.mul_(2)
    return x.t()[1:] + 1


@pytest.mark.parametrize("fn", [cache_step, view_after_an_update])
def test_a_block_updates_its_callers_tensor(fn, device):
    as_eager(fn, (rand(device, 3, 4),))
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()


@pytest.mark.short
def test_a_teacher_in_the_block_gets_no_gradient(device):
    teacher = nn.TransformerEncoderLayer(4, 2, 8, 0.0, device=device)

    def fn(x):
        with torch.inference_mode():
            target = teacher(x)
            with torch.enable_grad():
                still_none = x.t() * 2
            with torch.inference_mode(False):
                student = x.t().sin()
        return (student.t() - target).square(), still_none

    x = rand(device, 3, 4, grad=True)
    as_eager(fn, (x,))
    assert not torch.compile(fn, fullgraph=True)(x)[1].requires_grad


def test_inputs_may_come_to_overlap_in_the_block(device):
    def fn(a, b):
        with torch.inference_mode():
            first = a.sin()
            b.fill_(3)
            return first + a

    pool = rand(device, 12)
    as_eager(fn, *[(pool[:6], pool[n : n + 6]) for n in (6, 1, 2, 3)])


def test_a_block_without_such_a_view_keeps_its_code():
    fn = torch.inference_mode()(lambda x, weight: torch.mm(x, weight).relu().sum(1))
    assert keeps_its_code("view.inference", fn, (rand("cpu", 3, 4), rand("cpu", 4, 4)))


@pytest.mark.parametrize("patches", [frozenset(), DEFAULT])
def test_a_trace_that_fails_in_the_block_ends_it(patches):
    def backend(gm, inputs):
        gm.graph.find_nodes(op="call_method", target="sin")[0].target = "no_such_method"
        return torch._dynamo.lookup_backend("aot_eager")(gm, inputs)

    fn = torch.inference_mode()(lambda x: x.sin())
    outcome = trial(fn, [((rand("cpu", 3),), {})], Setting(patches), backend=backend)
    assert "no_such_method" in str(outcome.error)
    assert torch.is_grad_enabled() and not torch.ones(1).is_inference()
