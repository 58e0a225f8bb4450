"""Common layers on a length that depends on the data, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from strideguard.patches._infra.demo import masks, rand
from strideguard.replay.setting import CAPTURE
from strideguard.search.control import loop
from tests.support import as_eager, keeps_its_code, same


def heads(x):
    return x.unflatten(1, (2, 2)).mT


LAYERS = {
    "instance_norm": lambda: nn.InstanceNorm1d(4, affine=True),
    "batch_norm": lambda: nn.BatchNorm1d(4),
    "max_pool": lambda: nn.MaxPool1d(2),
    "adaptive_pool": lambda: nn.AdaptiveAvgPool1d(3),
    "bmm": lambda: lambda x: (x.mT @ x).softmax(-1) @ x.mT,
    "attention": lambda: lambda x: F.scaled_dot_product_attention(*[heads(x)] * 3),
    "cumsum": lambda: lambda x: x.cumsum(-1),
    "logsigmoid": lambda: F.logsigmoid,
    "linear_of_one_feature": lambda: (
        lambda x: F.linear(x.mT[:, :, :1].sin().flatten(0, 1), x.new_ones(3, 1))
    ),
    "diagonal": lambda: lambda x: x.diagonal(0, 1, 2).sin(),
}


def on_kept_frames(layer):
    return lambda x, keep: layer(x.index_select(2, keep.nonzero()[:, 0]))


@pytest.mark.sampled
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_trains_on_kept_frames(name, device):
    layer = LAYERS[name]()
    layer = layer.to(device) if isinstance(layer, nn.Module) else layer
    x = rand(device, 2, 4, 12, grad=True)
    calls = [(x, keep) for keep in masks(device, 12, 9, 6)]
    with torch._dynamo.error_on_graph_break(True):
        same(on_kept_frames(layer), *calls)


def updated(y):
    y.as_strided((y.size(0), 2), (4, 2)).mul_(3)
    return y


def tiles_updated(y):
    y.unfold(1, 2, 2).mul_(3)
    return y


AS_STRIDED = {
    "gaps": lambda y: y[:, :2].as_strided((y.size(0), 2), (4, 2)),
    "frames": lambda y: F.pad(y[:, 0], (0, 3)).as_strided((y.size(0), 4), (1, 1)),
    "inner_size": lambda y: y.t().contiguous().as_strided((2, y.size(0)), (2 * y.size(0), 1)),
    "of_a_broadcast": lambda y: y[:, :1].expand(-1, 3).as_strided((y.size(0),), (4,)),
    "copy": lambda y: torch.as_strided_copy(y, (y.size(0), 3), (4, 1)),
    "update": updated,
    "update_of_tiles": tiles_updated,
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", AS_STRIDED)
def test_as_strided_trains_on_any_number_of_rows(name, device):
    x = rand(device, 6, 4, grad=True)
    calls = [(x, keep) for keep in masks(device, 6, 4, 1, 0)]
    as_eager(lambda x, keep: AS_STRIDED[name](x[keep] * 2).sin(), *calls)


def test_the_gradient_of_as_strided_keeps_its_code_if_no_size_depends_on_the_data():
    def fn(x):
        return x.as_strided((x.size(0), 3, 2), (4, 1, 1)).sin()

    assert keeps_its_code("view.masked_gradient", fn, (rand("cpu", 6, 4, grad=True),))


def test_a_write_through_unbind_takes_a_data_dependent_size(device):
    def fn(x, keep):
        kept = x[keep]
        kept.unbind(1)[1].mul_(2)
        return kept

    same(fn, *[(rand(device, 6, 3), keep) for keep in masks(device, 6, 4, 2)])


@pytest.mark.short
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_norm_takes_no_frames(fullgraph):
    fn = on_kept_frames(nn.BatchNorm1d(4).eval())
    with torch._dynamo.config.patch(CAPTURE), torch.no_grad():
        torch._dynamo.reset()
        compiled, x = (
            torch.compile(fn, backend="aot_eager", fullgraph=fullgraph),
            rand("cpu", 2, 4, 6),
        )
        for keep in masks("cpu", 6, 3, 0):
            torch.testing.assert_close(compiled(x, keep), fn(x, keep))


class Detector(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.head = nn.Sequential(nn.Conv2d(3, 4, 3), *layers)

    def forward(self, crops, keep):
        return self.head(crops[keep])


HEADS = {
    "plain": lambda: [],
    "batch_norm": lambda: [nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1)],
    "group_norm": lambda: [nn.GroupNorm(2, 4), nn.MaxPool2d(2)],
    "pool": lambda: [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 2)],
}


@pytest.mark.parametrize("name", HEADS)
def test_a_detector_takes_no_detections(name, device):
    model, crops = Detector(*HEADS[name]()).to(device).eval(), rand(device, 4, 3, 6, 6)
    calls = [(crops, keep) for keep in masks(device, 4, 2, 0, 1)]
    exported = torch.export.export(model, calls[0]).module()
    with torch.no_grad():
        for call in calls:
            torch.testing.assert_close(exported(*call), model(*call))
        as_eager(model, *calls)


def test_a_batch_norm_trains_on_no_rows_and_keeps_its_statistics(device):
    ours, theirs = (Detector(nn.BatchNorm2d(4)).to(device) for _ in range(2))
    ours.load_state_dict(theirs.state_dict())
    torch._dynamo.reset()
    compiled, crops = torch.compile(ours, fullgraph=True), rand(device, 4, 3, 6, 6)
    for keep in masks(device, 4, 3, 0):
        with torch._dynamo.config.patch(CAPTURE):
            for model in (compiled, theirs):
                model(crops, keep).sin().sum().backward()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
        grads = ([p.grad for p in model.parameters()] for model in (ours, theirs))
        torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


@pytest.mark.short
def test_export_takes_a_norm_on_kept_frames():
    class Model(nn.Module):
        def forward(self, x, keep):
            return on_kept_frames(F.instance_norm)(x, keep)

    x, (first, second) = rand("cpu", 2, 4, 6), masks("cpu", 6, 3, 5)
    program = torch.export.export(Model(), (x, first))
    torch.testing.assert_close(program.module()(x, second), Model()(x, second))


TRIED_TWICE = {
    "reshape": lambda y: y.mT.reshape(y.size(0), -1),
    "logsumexp": lambda y: y.logsumexp(0),
}


@pytest.mark.parametrize("name", TRIED_TWICE)
def test_export_keeps_nothing_of_a_try_that_failed(name):
    class Model(nn.Module):
        def forward(self, x, keep):
            return TRIED_TWICE[name](x[keep])

    x, (first, second) = rand("cpu", 6, 4, 3), masks("cpu", 6, 3, 1)
    program = torch.export.export(Model(), (x, first))
    torch.testing.assert_close(program.module()(x, second), Model()(x, second))
    assert all(node.users for node in program.graph.nodes if name in str(node.target))


def test_norms_still_raise_in_eager_and_still_script():
    with pytest.raises(ValueError, match="more than 1 spatial element"):
        F.instance_norm(torch.ones(2, 3, 1))
    norm, x = nn.Sequential(nn.InstanceNorm1d(3), nn.BatchNorm1d(3)), torch.randn(2, 3, 4)
    if hasattr(torch.jit, "script"):
        torch.testing.assert_close(torch.jit.script(norm)(x), norm(x))


def test_a_loop_on_kept_rows_has_a_backward(device):
    def fn(x, keep):
        kept = x[keep]
        torch._check(kept.size(0) >= 2)
        return loop("while", lambda t: t.softmax(-1), kept)

    same(fn, (rand(device, 6, 5, 1, grad=True), masks(device, 6, 4)[0]))
