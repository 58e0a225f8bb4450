import math

import pytest
import torch

from strideguard.activation.selection import DEFAULT
from strideguard.patches._infra.demo import PADDING, WIDE, any_batch, masks, rand
from tests.support import allocations, assert_expected_inline, code_of, same

PAD_OUTPUTS = {**PADDING, "pad_outputs": True}
PAD_DYNAMIC = {**PADDING, "pad_dynamic_shapes": True}


def test_the_outermost_dimension_need_not_be_the_first_and_there_is_no_recompile(device):
    calls = [(rand(device, n, 50, 1025).transpose(0, 1),) for n in (3, 5)]
    for (x,) in calls:
        torch._dynamo.mark_dynamic(x, 1)
    (source,) = code_of(lambda x: x + 1, *calls, **PAD_OUTPUTS)
    assert_expected_inline(allocations(source), """(50, s, 1025), (1056, 52800, 1)""")


def test_an_unbacked_batch_is_padded(device):
    calls = [(rand(device, 6, WIDE), keep) for keep in masks(device, 6, 3, 5)]
    (source,) = code_of(lambda x, keep: x[keep] + 1, *calls, **PAD_OUTPUTS)
    assert "(u, 1026), (1056, 1)" in allocations(source)
    same(lambda x, keep: x[keep] + 1, *calls, config=PAD_OUTPUTS)


def test_a_padded_dynamic_batch_can_be_viewed(device):
    def fn(x):
        y = x.sigmoid()
        return y.sum(1), y.view(-1, 2, 4, 33, 35).transpose(1, 2).reshape(-1, 8, 33, 35) + 1

    same(
        fn,
        *[(any_batch(rand(device, n, 8, 33, 35, last=True)),) for n in (3, 5)],
        config=PAD_OUTPUTS,
    )


@pytest.mark.parametrize("asked", [False, True])
def test_intermediates_are_padded_only_by_name_and_outputs_never(asked, device):
    patches = DEFAULT | {"padding.intermediates"} if asked else DEFAULT
    call = any_batch(rand(device, 3, WIDE)), rand(device, WIDE, WIDE)
    (source,) = code_of(lambda x, w: x.sin() @ w, call, patches=patches, **PADDING)
    assert allocations(source).splitlines() == [
        f"(s, 1026), ({1056 if asked else 1026}, 1)",
        "(s, 1026), (1026, 1)",
    ]


def test_symbolic_strides_are_padded_and_small_static_ones_are_not(device):
    x = rand(device, 3, 9, 7)
    torch._dynamo.mark_dynamic(x, 1)
    (source,) = code_of(lambda x: x + 1, (x,), **PAD_DYNAMIC, pad_outputs=True)
    _, strides = eval(allocations(source), {"s": 9, "math": math})
    assert strides == (64, 7, 1)


def test_backward_with_padded_symbolic_strides_at_three_shapes(device):
    def fn(a, b):
        return ((a @ b).t().sin() @ a).tanh()

    calls = [
        (rand(device, n, 8, grad=True), rand(device, 8, k, grad=True))
        for n, k in [(4, 37), (5, 70), (7, 33)]
    ]
    same(fn, *calls, sizes="dynamic", config=PAD_DYNAMIC)
