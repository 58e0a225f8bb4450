import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import strideguard
from strideguard.patches._infra.demo import masks, ops, rand
from tests.support import allocations, as_eager, assert_expected_inline, code_of, define, same


def contiguous(x, *args, **kwargs):
    return x.new_empty(x.shape)


def test_lists_optionals_and_keywords_get_eagers_strides_and_offsets(device):
    def kernel(x, more, extra, *, other):
        given = [t for t in (x, *more, extra, other) if t is not None]
        return sum((n + 1) * ops().sense(t) for n, t in enumerate(given))

    op = define(
        "(Tensor x, Tensor[] more, Tensor? extra, *, Tensor other) -> Tensor", kernel, contiguous
    )

    def fn(x):
        a, b = (x + 1).t()[1:], (x.t() * 2).contiguous()[1:]
        return op(a, [b, a.cos()], None, other=b), op(b, [], a[:1].expand(9, 6), other=a)

    same(fn, (rand(device, 6, 10),))
    same(fn, (rand(device, 6, 10),), sizes="dynamic")


def test_a_slice_is_computed_alone_at_its_offset(device):
    sense = ops().sense
    (source,) = code_of(lambda x: sense((x * 2)[2:3]), (rand(device, 100, 6),))
    assert_expected_inline(allocations(source), """(18, ), (1, )""")


def test_unbacked_strides_cost_no_second_copy(device):
    sense = ops().sense

    def fn(x, keep):
        return sense(sense(x[keep].t().contiguous()))

    calls = [(rand(device, 8, 4), keep) for keep in masks(device, 8, 3, 5)]
    same(fn, *calls)
    assert allocations(code_of(fn, *calls)[0]).count("(4, u)") == 1


def test_a_mutated_copy_of_an_input_with_an_offset(device):
    sense_ = ops().sense_

    def fn(x):
        y = x.clone()
        sense_(y)
        return y.sin()

    same(fn, (rand(device, 6, 2)[2:],))


def test_mutated_views_between_convolutions(device):
    sense_ = ops().sense_

    def fn(x, weight):
        y = F.conv2d(x, weight) * 2
        sense_(y[:, 2:])
        sense_(y[1:, :, 1:].transpose(2, 3))
        return F.conv2d(y, weight)

    weight = rand(device, 8, 8, 3, 3)
    same(fn, (rand(device, 2, 8, 6, 6), weight), (rand(device, 3, 8, 7, 7), weight))


@pytest.mark.parametrize("effects", [False, True])
@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("needs_contiguous_strides", (3, 1)),
        ("needs_fixed_stride_order", (1, 10)),
        ("needs_exact_strides", (1, 20)),
    ],
)
def test_explicit_tags_are_respected(tag, expected, effects, device):
    seen = []

    def kernel(x):
        seen.append(x.stride())
        return x.contiguous() + 1

    op = define("(Tensor x) -> Tensor", kernel, contiguous, [getattr(torch.Tag, tag)])
    if effects:
        torch._higher_order_ops.effects._register_effectful_op(
            op, torch._library.effects.EffectType.ORDERED
        )
    code_of(lambda x: op((x.t().contiguous() + 1).t()[:, ::2]), (rand(device, 10, 6),))
    if tag == "needs_fixed_stride_order":
        assert seen[-1][0] == 1
    else:
        assert seen[-1] == expected


def test_a_fallback_keeps_channels_last_in_forward_after_its_use_in_backward(device):
    def backward_op(grad, x):
        return torch.ops.aten.grid_sampler_3d_backward(
            grad, x.sin(), grid, 0, 0, False, [True, True]
        )[1]

    grid, x = rand(device, 2, 2, 2, 2, 3), rand(device, 2, 4, 3, 3, 3, last=True, grad=True)
    code_of(lambda x: F.grid_sample(x, grid, align_corners=False), (x,))
    (source,) = code_of(backward_op, (rand(device, 2, 4, 2, 2, 2), x.detach()))
    assert_expected_inline(allocations(source), """(2, 4, 3, 3, 3), (108, 1, 36, 12, 4)""")


@pytest.mark.parametrize("kind", ["linear", "conv"])
def test_weight_norm_stays_right(kind, device):
    norm = nn.utils.parametrizations.weight_norm
    if kind == "linear":
        model, x = norm(nn.Linear(1025, 3)), rand(device, 4, 1025, grad=True)
    else:
        model = nn.Sequential(nn.Conv2d(8, 128, 3), nn.Tanh(), norm(nn.Conv2d(128, 128, 3)))
        x = rand(device, 2, 8, 6, 6, grad=True)
    same(model.to(device), (x,), padding=True)


def two_results(x):
    return x.contiguous() * 2, x.t().contiguous().t() + 1


@pytest.mark.parametrize("config", [{}, {"size_asserts": False}])
def test_a_wrong_fake_is_repaired_with_one_warning(config, device):
    op = define(
        "(Tensor x) -> (Tensor, Tensor)", two_results, lambda x: (contiguous(x), contiguous(x))
    )

    def fn(x):
        a, b = op(x)
        return (a * b).sum(0)

    compiled = torch.compile(fn, fullgraph=True, options=config)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in (rand(device, 6, 10), rand(device, 6, 10), rand(device, 7, 9)):
            torch.testing.assert_close(compiled(x), fn(x))
    (message,) = [str(w.message) for w in caught if "strideguard" in str(w.message)]
    assert_expected_inline(
        message.replace(str(op), "OP"),
        """strideguard: OP returned strides (1, 6), but its fake promised (10, 1). The result is copied into the promised layout on every call. To save the copy, make register_fake return the kernel's strides, or make the kernel return the fake's.""",  # noqa: E501
    )


def test_a_right_fake_costs_no_copy(device):
    results = []

    def kernel(x):
        results.append(x * 2)
        return results[-1]

    op = define("(Tensor x) -> Tensor", kernel, torch.empty_like)
    returned = torch.compile(lambda x: op(x), fullgraph=True)(rand(device, 6, 10).t())
    assert returned.data_ptr() == results[-1].data_ptr()


def test_a_wrong_fake_is_repaired_in_a_package(device, capfd):
    op = ops().wrong_fake
    with torch.no_grad():
        report = strideguard.check(
            lambda x: op(x.t()).sum(0),
            (rand(device, 6, 10),),
            layouts="given",
            export=True,
            raise_exception=False,
        )
    assert [fault.message for fault in report.faults] == [
        "the fake promises other strides than the kernel returns"
    ]
    assert (
        capfd.readouterr().err.count("returned strides (6, 1), but its fake promised (1, 10)") == 1
    )


@pytest.mark.parametrize("dim", [0, 1])
def test_an_op_mutates_a_slice_of_a_data_dependent_length(dim, device):
    sense_ = ops().sense_

    def fn(x, keep):
        sense_(x.narrow(dim, 1, 7 - keep.sum().item()), False)
        return x + 1

    as_eager(fn, *[(rand(device, 9, 8)[1:], keep) for keep in masks(device, 7, 4, 0, 7)])
