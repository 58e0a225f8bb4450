"""Memory order does not reach a result."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

import strideguard
from strideguard.patches._infra.demo import rand
from strideguard.replay.compilers import Exported
from strideguard.replay.setting import Setting
from tests.support import code_of, same

INDICES = {
    "argmax": lambda x: (x[0, 0].t() * 3).argmax(),
    "argmin_of_a_sum": lambda x: x.sum(-1).argmin(),
    "pool": lambda x: F.max_pool2d(x.mT, 6, return_indices=True),
}


@pytest.mark.parametrize("vectors", [None, 1])
@pytest.mark.parametrize("name", INDICES)
def test_indices_count_in_the_order_of_the_dimensions(name, vectors, device):
    with torch._inductor.config.patch({"cpp.simdlen": vectors}):
        same(INDICES[name], *[(rand(device, 3, 5, 12, 18, last=True),) for _ in range(2)])


def test_an_index_of_a_contiguous_tensor_keeps_its_code():
    args = (rand("cpu", 9, 16),)
    stock, patched = (
        code_of(lambda x: (x * 2).argmax(), args, **options)[0].partition("async_compile = ")[2]
        for options in ({"patches": frozenset()}, {})
    )
    assert stock == patched


def test_the_backward_of_a_3d_pool_gets_contiguous_indices(device):
    x = rand(device, 1, 3, 6, 4, 8, last=True, grad=True)
    same(lambda x: F.adaptive_max_pool3d(x, (3, 2, 2)), (x,))


@pytest.mark.short
@pytest.mark.parametrize("grad", [False, True])
def test_the_usual_attention_is_still_fused(grad):
    def fn(q, k, v):
        q, k, v = (t.permute(0, 2, 1, 3) for t in (q, k, v))
        return (q @ k.transpose(-2, -1)).div(3.0).softmax(-1) @ v

    counters.clear()
    source = code_of(fn, tuple(rand("cpu", 2, 5, 3, 8, grad=grad) for _ in range(3)))[0]
    assert "_scaled_dot_product" in source


def test_attention_with_a_softmax_over_the_queries_is_not(device):
    def fn(q, k, v):
        return (q @ k.transpose(-2, -1)).div(3.0).softmax(-2) @ v

    same(fn, tuple(rand(device, 2, 3, 5, 8) for _ in range(3)))


def test_a_package_takes_a_diagonal_whichever_size_is_the_smaller(device):
    calls = [(rand(device, rows, 4),) for rows in (6, 2)]
    same(lambda x: x.diagonal() + 1, *calls, export=True)


def test_a_package_updates_an_input_of_another_layout_at_any_size(device):
    def fn(x, weight):
        return x.mul_(2) @ weight

    weight = rand(device, 4, 3)
    calls = [((x, weight), {}) for x in (rand(device, 5, 4), rand(device, 4, 7).t())]
    setting = Setting(strideguard.activation.selection.DEFAULT, export=True)
    with setting.applied(), torch.no_grad():
        package = Exported(fn, setting, calls)
        for (x, _), _ in calls:
            doubled = x * 2
            torch.testing.assert_close(package(x, weight), doubled @ weight)
            assert torch.equal(x, doubled)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: x * y,
        lambda x, y: y.copy_(x),
        lambda x, y: x.copy_(y),
        lambda x, y: x[1:].sum(),
    ],
)
def test_a_lazily_negated_tensor_keeps_its_sign(fn, device):
    x = torch.randn(5, dtype=torch.complex64, device=device).conj().imag
    same(fn, (x, rand(device, 5)))


STRIDES = {
    "angle": lambda x, y: torch.complex(x, x).angle(),
    "alpha": lambda x, y: torch.add(y[:, :, :1], x, alpha=2),
    "addr": lambda x, y: x[0, :, 0].t().addr(y[0, 0, 0], y[0, :, 0, 0], beta=0),
    "put": lambda x, y: x.put(torch.tensor([1], device=x.device), y.flatten()[:1]),
    "native_channel_shuffle": lambda x, y: torch.native_channel_shuffle(x, 2),
}


@pytest.mark.parametrize("name", STRIDES)
def test_more_ops_have_eagers_strides(name):
    same(STRIDES[name], (rand("cpu", 2, 4, 3, 5, last=True), rand("cpu", 2, 4, 3, 5)))


def test_the_fast_path_of_an_encoder_layer_has_eagers_strides():
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True).eval()
    same(layer, (rand("cpu", 2, 8, 5).mT,))


def test_a_scatter_on_an_updated_input_is_exported_with_eagers_strides(device):
    def fn(x):
        return x.mul_(2).slice_scatter(x[:, :1] + 1, 1, 0, 1)

    same(fn, (rand(device, 4, 12)[:, ::2],), export=True)
