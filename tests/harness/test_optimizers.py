"""Graphs that update or train tensors which are not among their inputs."""

import pytest
import torch
from torch import nn

import strideguard
from strideguard import LayoutError
from strideguard.blame import diagnosis
from strideguard.replay import graph_info
from tests.harness import miscompiled
from tests.support import skips_a_graph


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(diagnosis, "SECONDS", 0)


def static(tensor):
    torch._dynamo.mark_static_address(tensor, guard=True)
    return tensor


@pytest.mark.parametrize("foreach", [True, False])
def test_a_compiled_optimizer_is_checked_and_steps_once(foreach, device, capsys):
    def trained():
        torch.manual_seed(0)
        torch._dynamo.reset()
        layer = nn.Linear(8, 8).to(device)
        optimizer = torch.optim.Adam(layer.parameters(), foreach=foreach)
        step = torch.compile(lambda: optimizer.step())
        for x in torch.randn(3, 4, 8, device=device):
            layer(x).square().mean().backward()
            step()
        return layer.state_dict(), optimizer.state_dict()["state"]

    with strideguard.watch("raise"):
        watched = trained()
    said = capsys.readouterr().err
    assert "checked 3 calls" in said and not skips_a_graph(said)
    torch.testing.assert_close(watched, trained(), rtol=0, atol=0)


@pytest.mark.parametrize("mark", [static, lambda tensor: tensor], ids=["attribute", "input"])
def test_a_wrong_update_of_a_list_is_found_and_undone(mark, device):
    weight = mark(nn.Parameter(torch.ones(4, device=device)))

    @torch.compile
    def update(x):
        with torch.no_grad():
            torch._foreach_add_([weight], [miscompiled.gain(x)])

    with pytest.raises(LayoutError, match="mutation: weight "), strideguard.watch("raise"):
        update(torch.ones(4, device=device))
    assert weight.tolist() == [1] * 4


def test_static_statistics_are_updated_once(device):
    mean, variance = (static(torch.zeros(8, device=device)) for _ in range(2))
    x = torch.ones(4, 8, device=device)
    with strideguard.watch("raise"):
        torch.compile(lambda x: nn.functional.batch_norm(x, mean, variance, training=True))(x)
    torch.testing.assert_close(mean, x[0] / 10)


def test_the_gradient_of_a_static_tensor_is_compared(device):
    weight = static(torch.randn(4, 8, device=device, requires_grad=True))
    with pytest.raises(LayoutError, match="gradient of weight"), strideguard.watch("raise"):
        torch.compile(lambda: miscompiled.wrong_backward(weight.sin()))().sum().backward()


def test_a_write_that_was_not_foreseen_is_not_made_twice(device, monkeypatch):
    monkeypatch.setattr(graph_info, "may_write_unseen", lambda node: False)
    total = static(torch.zeros(4, device=device))
    with strideguard.watch("raise"):
        torch.compile(lambda x: torch._foreach_add_([total], [x]))(torch.ones(4, device=device))
    assert total.tolist() == [1] * 4
