import pytest
import torch
import torch.nn.functional as F

from strideguard.patches._infra.demo import WIDE, masks, ops, rand
from strideguard.search.case import NAMES
from tests.support import allocations, assert_expected_inline, code_of, same

RESHAPES = {
    "flatten_transposed": lambda y: y.t().reshape(-1) * 2,
    "regroup_transposed": lambda y: y.t().reshape(-1, 4) + 1,
    "merge_into_rows": lambda y: (y + 1).view(-1, 3, 4).transpose(1, 2).reshape(-1, 3).sum(0),
    "column_slice": lambda y: y[:, :6].reshape(-1, 3, 2),
    "strides_hold_the_size": lambda y: y.t().contiguous()[1:, None].permute(2, 0, 1),
    "windows": lambda y: F.pad(y.t(), (1, 1)).unfold(1, 2, 2).sum(-1),
    "window_on_a_copy": lambda y: y.t().contiguous()[2:].as_strided((2, 2), (3, 1)) + 1,
}


@pytest.mark.parametrize("name", RESHAPES)
def test_views_with_an_unbacked_size(name, device):
    x = rand(device, 8, 12)
    same(lambda x, keep: RESHAPES[name](x[keep]), *[(x, keep) for keep in masks(device, 8, 3, 6)])


def test_a_view_with_an_unbacked_size_is_no_copy(device):
    def fn(x, keep):
        return (x[keep] + 1)[:, :6].reshape(-1, 3, 2)

    (source,) = code_of(fn, (rand(device, 8, 12), *masks(device, 8, 4)))
    assert "(u, 3, 2)" not in allocations(source)
    assert "3, 2), (12, 2, 1), 0)" in source


@pytest.mark.parametrize("start", [16, 17], ids=["aligned", "misaligned"])
def test_a_window_beyond_an_input_sees_the_callers_memory_in_every_replay(start, device):
    def fn(x):
        return x.as_strided((3, 12), (16, 1)) + 1

    compiled = torch.compile(fn, mode="reduce-overhead", fullgraph=True)
    for whole in torch.randn(4, 96, device=device):
        x = whole.clone().as_strided((4, 8), (16, 1), start)
        torch.testing.assert_close(compiled(x), fn(x))


def _write_through_window(x):
    y = x.t().contiguous()
    y[1:].as_strided((2, 2), (5, 2)).mul_(3)
    return y + 1


WINDOWS = {
    "past_a_slice": lambda x: (x + 1)[:, :2].as_strided((4, 6), (6, 1)) * 2,
    "chain": lambda x: x.t().contiguous().split(2)[1].t()[1:].as_strided((3, 2), (4, 1), 1) + 1,
    "copy_of_a_slice": lambda x: x[2:].clone().as_strided((2, 2), (6, 1), 1) + 1,
    "input": lambda x: x[1:].as_strided((2, 2), (6, 1), 2) + 1,
    "copy": lambda x: torch.as_strided_copy((x + 1)[:, 2:], (2, 2), (6, 1)),
    "scatter": lambda x: x.t().contiguous().as_strided_scatter(x[:2, :2], (2, 2), (5, 1), 3) + 1,
    "write": _write_through_window,
}


@pytest.mark.parametrize("name", WINDOWS)
def test_as_strided_counts_in_eagers_memory(name, device):
    same(WINDOWS[name], (rand(device, 4, 6),))


def test_as_strided_on_a_convolution_in_backward_too(device):
    def fn(x, weight):
        return F.conv2d(x, weight).sin()[:, 1:].as_strided((3, 4), (9, 2)).square()

    same(fn, (rand(device, 2, 4, 5, 5, grad=True), rand(device, 4, 4, 3, 3, grad=True)))


def test_freezing_keeps_eagers_strides_for_windows_and_unbacked_outputs(device):
    conv = torch.nn.Conv2d(4, 4, 3, padding=1, device=device).eval()

    def fn(x, keep):
        window = conv(x).sin()[:, 1:].as_strided((3, 4), (9, 2)) + 1
        return window, conv(x[..., keep]).relu()

    x = rand(device, 2, 4, 5, 7)
    same(fn, *[(x, keep) for keep in masks(device, 7, 3, 5)], config={"freezing": True})


def test_the_disk_caches_tell_an_inputs_offsets_apart(device):
    def fn(x):
        return x.as_strided((3, 2), (4, 1), 9) * 2

    compiled = torch.compile(fn, fullgraph=True)
    for offset in (4, 8, 0):
        x = rand(device, 35 + offset)[offset:]
        torch.testing.assert_close(compiled(x), fn(x))


def test_pinning_a_base_adds_no_buffer(device):
    (source,) = code_of(WINDOWS["past_a_slice"], (rand(device, 4, 6),))
    assert len(allocations(source).splitlines()) <= 2


@pytest.mark.parametrize("dtype", [torch.complex64, torch.int16, torch.int64])
def test_dtype_views_of_a_contiguous_copy(dtype, device):
    same(lambda x: x.t().contiguous()[1:].view(dtype), (rand(device, 4, 6),))


def test_cond_over_a_padded_view(device):
    def fn(a, b, flag):
        return torch.cond(flag, lambda y: y.sin(), lambda y: y.cos(), ((a @ b)[1:].t(),))

    a, b = rand(device, 4, 8), rand(device, 8, WIDE)
    same(fn, *[(a, b, torch.tensor(flag, device=device)) for flag in (True, False)], padding=True)


def test_cond_over_a_slice_of_a_dynamic_size(device):
    def fn(x, flag):
        return torch.cond(
            flag, lambda y: y.new_ones(y.shape), lambda y: y.new_zeros(y.shape), (x[:, 1::2],)
        )

    same(fn, *[(rand(device, 3, n), torch.tensor(n == 5, device=device)) for n in (5, 7, 9)])


def test_overlapping_windows_on_a_norm(device):
    sense = ops().sense

    def fn(x, weight, floor):
        y = torch.logaddexp(floor, F.conv_transpose1d(x, weight))
        return sense(F.instance_norm(y, eps=0.1).unfold(1, 2, 1))

    same(fn, (rand(device, 4, 1, 6), rand(device, 1, 3, 3), rand(device, 8)))


@pytest.mark.parametrize("window", [lambda n: 2, lambda n: n - 4], ids=["fixed", "growing"])
def test_overlapping_windows_with_dynamic_sizes(window, device):
    sense = ops().sense

    def fn(x):
        return sense((x.cumsum(0) * 2).unfold(0, window(x.size(0)), 1))

    same(fn, *[(rand(device, n, 4),) for n in (6, 9)], sizes="dynamic")


def test_a_saved_view_with_an_unbacked_inner_size(device):
    sense = NAMES["sense"]  # the fuzzer's has a gradient

    def fn(x, keep, flag, weight):
        y = x[keep]
        torch._check(y.size(0) >= 4)
        y = torch.cond(flag, lambda t: sense(t), lambda t: sense(t * 2), (y,))
        return F.conv_transpose2d(y.permute(1, 2, 0, 3), weight, stride=2)

    x, weight = rand(device, 8, 6, 6, 6, grad=True), rand(device, 6, 3, 1, 1, grad=True)
    flag = torch.tensor(True, device=device)
    same(fn, *[(x, keep, flag, weight) for keep in masks(device, 8, 5, 7)])


IDENTITIES = {
    "literal": lambda y: y * 1,
    "constant": lambda y: torch.ones_like(y) * y,
    "chain": lambda y: (y - torch.zeros_like(y)) / torch.ones_like(y),
}


@pytest.mark.parametrize("name", IDENTITIES)
def test_a_window_and_its_identity_keep_their_own_strides(name, device):
    sense = ops().sense

    def fn(x, flag):
        y = torch.cond(flag, lambda t: t.sin(), lambda t: t.cos(), (x,))
        window, rows = y.as_strided((3, 4), (6, 1), 0), y[1:]
        copy = IDENTITIES[name](rows)
        return window, IDENTITIES[name](window), sense(rows), copy.as_strided((2, 2), (3, 1), 0) + 1

    same(fn, (rand(device, 5, 4, 4), torch.tensor(True, device=device)))


@pytest.mark.parametrize("name", IDENTITIES)
def test_an_identity_keeps_its_strides_through_an_update_of_a_part(name, device):
    def fn(x):
        x[2:] = x[:-2].clone()
        y = IDENTITIES[name](x)
        y[1:].copy_(y[1:].cumsum(1))
        return y

    same(fn, (rand(device, 4, 7)[:, :4],))


def test_an_identity_that_nothing_looks_at_is_still_dropped(device):
    def fn(x, weight):
        return (x[:, :4] + torch.zeros_like(x[:, :4])) @ weight

    (source,) = code_of(fn, (rand(device, 6, 8), rand(device, 4, 3)))
    assert allocations(source) == "(6, 3), (3, 1)"


OUTPUTS = {
    "chunks": lambda a, b: (a @ b).chunk(2),
    "unbind": lambda a, b: (a @ b).sin().unbind(1)[:2],
    "stepped_and_expanded": lambda a, b: (a @ b)[:, None, ::2].expand(-1, 2, -1),
    "view_of_a_sum": lambda a, b: (a[:, :, None] * b).sum(1).t(),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_no_padded_stride_reaches_the_user(name, device):
    same(OUTPUTS[name], (rand(device, 4, 8), rand(device, 8, WIDE)), padding=True)


def test_outputs_that_are_views_share_one_buffer(device):
    args = rand(device, 4, 8), rand(device, 8, WIDE)
    (source,) = code_of(OUTPUTS["chunks"], args, disable_padding_cpu=False)
    assert_expected_inline(allocations(source), """(4, 1026), (1026, 1)""")


def test_windows_of_windows_share_the_memory_of_their_base(device):
    def fn(x):
        y = x.sin()
        return y, y.unfold(0, 2, 1).unfold(-2, 2, 2)

    same(fn, *[(rand(device, n, 4, 4),) for n in (6, 7)])


def test_an_incoming_gradient_keeps_its_strides_when_an_added_zero_is_dropped(device):
    def fn(x):
        y = x.sin()
        y[0:] = y + 0
        return y

    same(fn, (rand(device, 4, 3).t().requires_grad_(),))


def negated_here(z):
    y = z * 2
    y.conj().imag.add_(1)
    return y, z.conj().imag * 3


@pytest.mark.parametrize(
    ("fn", "view"),
    [
        (negated_here, lambda z: z),
        (lambda z: z.imag + 1, torch.conj),
        (lambda x: x[1:].clone(), lambda z: z.conj().imag),
        (lambda x: x.add_(1) * 2, lambda z: z.conj().imag),
        (lambda x: (x[1:].add_(1), x * 2)[1], lambda z: z.conj().imag),
    ],
)
def test_a_negated_view_has_its_sign_once(fn, view, device):
    ours = torch.randn(5, dtype=torch.complex64, device=device)
    theirs = ours.clone()
    torch._dynamo.reset()
    got, want = torch.compile(fn, fullgraph=True)(view(ours)), fn(view(theirs))
    torch.testing.assert_close((got, ours), (want, theirs))
