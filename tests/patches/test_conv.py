import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from strideguard.base.formats import channels_last_order
from strideguard.base.layouts import dense
from strideguard.compare.fakes import first_difference, layout_of_fake
from strideguard.patches._infra.demo import masks, rand
from strideguard.tensors.layout import Layout
from tests.support import code_of, same


def kept(x, keep):
    """Rows of a channels-last tensor, that are channels-last whatever indexing returns."""
    return x.movedim(1, -1)[keep].movedim(-1, 1)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("unknown", [0, -1], ids=["batch", "length"])
def test_the_fake_has_eagers_format_and_adds_no_guard(rank, unknown, device):
    grid = itertools.product(
        [False, True], [False, True], [1, 3], [(1, 1), (4, 1), (4, 4)], [False, True]
    )
    for x_last, w_last, kernel, (channels, groups), transposed in grid:
        x = rand(device, 8, channels, *[8] * rank, last=x_last)
        outer = (channels, 4 // groups) if transposed else (4, channels // groups)
        weight = rand(device, *outer, *[kernel] * rank, last=w_last)
        options = ([1] * rank, [0] * rank, [1] * rank, transposed, [0] * rank, groups)
        mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
        shape = list(x.shape)
        shape[unknown] = mode.shape_env.create_unbacked_symint()
        torch._check(shape[unknown] >= 0)
        order = channels_last_order(rank + 2) if x_last else range(rank + 2)
        fake_weight = mode.from_tensor(weight)
        with mode:
            fake_x = torch.empty_strided(shape, dense(shape, order), device=device)
            y = torch.convolution(fake_x, fake_weight, None, *options)
            backward = torch.ops.aten.convolution_backward
            fakes = y, *backward(y, fake_x, fake_weight, None, *options, [True, True, False])[:2]
        y = torch.convolution(x, weight, None, *options)
        reals = y, *backward(y, x, weight, None, *options, [True, True, False])[:2]
        for fake, real in zip(fakes, reals, strict=True):
            case = (x_last, w_last, kernel, channels, groups, transposed)
            assert layout_of_fake(fake, real).agrees_with(Layout.of(real)), case
        assert not mode.shape_env.guards


@pytest.mark.parametrize("rank", [1, 2])
def test_the_fake_has_eagers_format_for_groups_of_one_value(rank):
    for batch, length, kernel, out, w_last in itertools.product(
        [1, 4], [1, 2], [1, 2], [2, 4], [False, True]
    ):
        x = rand("cpu", batch, 2, *[length] * rank, last=True).double()  # which oneDNN leaves
        weight = rand("cpu", out, 1, *[kernel] * rank, last=w_last).double()
        args = x, weight, None, [1] * rank, [length % 2] * rank, [1] * rank, False, [0] * rank, 2
        op = torch.ops.aten.convolution.default
        assert first_difference(op, args, {}, op(*args), formats=True) is None


def test_the_result_is_right_when_the_kernel_changes_with_the_batch(device):
    def fn(x, weight, keep):
        return F.conv3d(kept(x, keep), weight).relu().sum(2)

    x, weight = rand(device, 5, 4, 5, 5, 5, last=True), rand(device, 3, 4, 3, 3, 3)
    calls = [(x, weight, keep) for keep in masks(device, 5, 3, 1, 0)]
    same(fn, *calls, strides=False, config={"size_asserts": False})


@pytest.mark.parametrize("shape", [(6, 4, 9), (6, 4, 5, 6)])
def test_backward_with_an_unbacked_last_dimension(shape, device):
    def fn(x, weight, keep):
        x = x[..., keep]
        torch._check(x.size(-1) >= 3)
        return (F.conv1d if x.dim() == 3 else F.conv2d)(x, weight, groups=2).tanh()

    x, weight = (
        rand(device, *shape, grad=True),
        rand(device, 6, 2, *[2] * (len(shape) - 2), last=True, grad=True),
    )
    same(fn, *[(x, weight, keep) for keep in masks(device, shape[-1], 4, 5)])


def test_the_private_convolution_op(device):
    def fn(x, weight, keep):
        flags = (False, False, True, True)
        return torch._convolution(
            kept(x, keep), weight, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, *flags
        )

    x, weight = rand(device, 6, 4, 5, 5, last=True), rand(device, 5, 4, 3, 3)
    same(fn, *[(x, weight, keep) for keep in masks(device, 6, 3, 2)])


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 8, 3),
            nn.BatchNorm2d(8),
            nn.MaxPool2d(2),
            nn.Upsample(scale_factor=2),
            nn.Conv2d(8, 8, 1),
            nn.GroupNorm(2, 8),
            nn.AdaptiveAvgPool2d(1),
        )

    def forward(self, x, keep):
        rows = kept(x, keep)
        torch._check(rows.size(0) >= 1)
        return self.layers(rows)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"config": {"freezing": True}},
        {"config": {"max_autotune": True}},
        pytest.param({"export": True}, marks=pytest.mark.slow),
    ],
    ids=["plain", "freezing", "max_autotune", "export"],
)
def test_pools_norms_and_upsampling_follow_a_convolution(options, device):
    model = Stack().eval().to(device, memory_format=torch.channels_last)
    x = rand(device, 5, 3, 10, 10, last=True)
    same(model, *[(x, keep) for keep in masks(device, 5, 3, 1)], **options)


def test_a_global_pool_of_an_unbacked_batch_has_a_gradient_and_stays_channels_last(device):
    def fn(x, weight, keep):
        rows = kept(x, keep)
        torch._check(rows.size(0) >= 1)
        return F.conv2d(F.adaptive_avg_pool2d(F.conv2d(rows, weight), 1), weight, padding=2)

    x, weight = rand(device, 6, 4, 5, 5, last=True, grad=True), rand(device, 4, 4, 3, 3, grad=True)
    same(fn, *[(x, weight, keep) for keep in masks(device, 6, 3, 2)])


@pytest.mark.long
def test_a_package_restrides_when_the_kernel_changes_with_the_batch(device):
    def fn(x, weight, keep):
        return F.conv3d(kept(x, keep), weight).sum(2)

    x, weight = rand(device, 5, 4, 5, 5, 5, last=True), rand(device, 3, 4, 3, 3, 3)
    same(fn, *[(x, weight, keep) for keep in masks(device, 5, 3, 1)], strides=False, export=True)


@pytest.mark.long
def test_a_package_that_folds_a_convolution_of_constants_at_run_time(device):
    image, weight = rand(device, 1, 4, 5, 5), rand(device, 4, 4, 3, 3)

    def fn(x):
        return F.conv2d(x, weight) + F.conv2d(image, weight)

    folding = {"aot_inductor.use_runtime_constant_folding": True}
    same(fn, (rand(device, 2, 4, 5, 5),), export=True, config=folding)


def test_a_masked_stack_stays_channels_last_without_copies(device):
    def fn(x, weight, keep):
        return F.conv2d(F.conv2d(kept(x, keep), weight).relu(), weight).relu()

    x, weight = rand(device, 6, 8, 7, 7, last=True), rand(device, 8, 8, 3, 3, last=True)
    (source,) = code_of(fn, (x, weight, *masks(device, 6, 3)))
    assert "8, 5, 5), (200, 1, 40, 8)" in source
    assert "(200, 25, 5, 1)" not in source


def test_strides_whose_order_depends_on_a_dynamic_size(device):
    def fn(x, depthwise, bias, weight):
        y = F.conv1d(x, depthwise, bias, groups=6)
        return F.conv2d(y.view(6, 2, -1, y.size(2)), weight)

    weights = [rand(device, *shape, grad=True) for shape in [(6, 1, 2), (6,), (6, 2, 1, 1)]]
    same(fn, *[(rand(device, 6, 6, n, grad=True), *weights) for n in (5, 7)], sizes="dynamic")
