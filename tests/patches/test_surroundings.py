"""Windows on an input that is a slice, before and after updates."""

import pytest

from strideguard.patches._infra.demo import rand
from strideguard.tensors.derived import derive
from tests.support import same


def read_after_an_update(x):
    return x.mul_(2).as_strided((2, 3), (7, 1), 5) + 1


def write_after_an_update(x):
    x.copy_(x.cos())
    x.as_strided((2, 3), (7, 1), 5).cumsum_(0)
    return x


def updates_after_the_cut(x):
    window = x.as_strided((2, 3), (7, 1), 4)
    x.mul_(2)
    window.sin_()
    x.permute(1, 0, 2).cumsum_(0)
    return window + 1


def write_through_unfold(x):
    x.mul_(2)[1:].unfold(1, 2, 3).neg_()
    return x + 1


@pytest.mark.parametrize("layout", ["stepped", pytest.param("offset", marks=pytest.mark.long)])
@pytest.mark.parametrize(
    "fn", [read_after_an_update, write_after_an_update, updates_after_the_cut, write_through_unfold]
)
def test_a_window_sees_the_memory_that_it_does_in_eager(fn, layout, device):
    same(fn, *[(derive(rand(device, n, 6, 2), layout),) for n in (4, 5)])
