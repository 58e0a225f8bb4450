"""Data-dependent sizes: a guess at one may choose a layout, but no value or error depends on it."""

import re

import pytest
import torch

from strideguard.patches._infra.demo import masks, rand
from strideguard.patches._infra.probes import sense
from strideguard.patches.view import differences
from tests.support import allocations, as_eager, code_of


def span(numbers):
    first, last = numbers.tolist()
    torch._check(last - first + 1 >= 1)
    return last - first + 1


def budget(numbers):
    used = numbers[0].item()
    torch._check(used >= 0)
    torch._check(used <= 10)
    return 12 - used


def dropped(numbers):
    return 9 - (torch.arange(9, device=numbers.device) < numbers[0]).nonzero().size(0)


def ramp(like, *shape):
    count = shape[0] * shape[1] * shape[2]
    return torch.arange(count, device=like.device).view(shape).cos()


USES = {
    "mixed_orders": lambda t, n: (
        (ramp(t, n, 2, 3).transpose(0, 1) * ramp(t, 2, n, 3)).transpose(0, 1).view(-1)
    ),
    "product": lambda t, n: ramp(t, 3, n, 4) @ ramp(t, 3, 4, 2),
    "update": lambda t, n: ramp(t, 2, 4, n).mT.cumsum_(1).mT.view(-1),
    "custom_op": lambda t, n: sense(ramp(t, 2, n, 3).mT * 2, False),
}


@pytest.mark.sampled
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("size", [span, budget, dropped])
def test_a_size_may_be_a_difference(size, use, device):
    calls = [(torch.tensor(pair, device=device),) for pair in ([2, 5], [6, 8])]
    as_eager(lambda numbers: USES[use](numbers, size(numbers)), *calls)


def source_is_written(y):
    flat = y[:, 1:].reshape(-1)
    y.add_(1)
    return flat * 2


def both_are_written(y):
    dense = y.t().contiguous()
    dense.mul_(2)
    y[:, 0] = 5
    return dense + y.t()


def an_older_view(y):
    column, flat = y[:, 1], y[:, :2].reshape(-1)
    flat.mul_(4)
    return column.sin()


def through_two(y):
    y[:, :3].flatten()[::2].contiguous().zero_()
    y.t().reshape(-1).neg_()
    return y


def after_a_break(y):
    flat = y[:, :2].reshape(-1)
    y.mul_(3)
    torch._dynamo.graph_break()
    flat.add_(1)
    return y + 0, flat + 0


@pytest.mark.sampled
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "fn", [source_is_written, both_are_written, an_older_view, through_two, after_a_break]
)
def test_a_reshape_is_a_view_at_the_sizes_at_which_it_is_in_eager(fn, grad, device):
    calls = [(rand(device, 5, 4, grad=grad), keep) for keep in masks(device, 5, 3, 1, 0, 5)]
    as_eager(lambda x, keep: fn(x[keep]), *calls, fullgraph=fn is not after_a_break)


def test_a_reshape_that_is_only_read_keeps_its_code(device):
    def code(**options):
        call = rand(device, 5, 4), *masks(device, 5, 3)
        (source,) = code_of(lambda x, keep: x[keep][:, :2].reshape(-1).sin(), call, **options)
        return allocations(source), re.findall(r"\bcpp_fused\w+|\btriton_\w+", source)

    assert code() == code(patches=frozenset())


def test_a_symbolic_size_of_one_is_broadcast(device):
    def fn(rows):
        values, scale = rows.split([6, rows.size(1) - 6], 1)
        return values.float() - scale.view(torch.int32).float()

    rows = torch.arange(40, dtype=torch.int16, device=device).view(5, 8)
    as_eager(fn, (rows,), (rows[:3],), dynamic=True)


def test_a_threaded_loop_over_a_difference():
    demo = differences.demo("cpu")
    with torch._inductor.config.patch({"cpp.threads": 2}):
        as_eager(demo.fn, *demo.calls)
