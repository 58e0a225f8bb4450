"""Views, updates and overlapping inputs under `vmap`, `grad` and `jvp`."""

import pytest
import torch
from torch.func import grad, jacfwd, jvp, vjp, vmap

from strideguard.patches import torch_version
from strideguard.patches._infra.demo import masks, rand
from tests.support import as_eager, code_of, keeps_its_code

LAYOUTS = {
    "transposed": lambda device, n: rand(device, 5, n).t(),
    "offset": lambda device, n: rand(device, n + 2, 5)[2:],
    "gaps": lambda device, n: rand(device, n + 1, 10)[1:, ::2],
}


def _through_views(a):
    doubled = a * 2
    doubled[:, 1:].mul_(a[:, :-1])
    return doubled.t().reshape(-1).sin(), a[1:].t()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_jvp_takes_views(device, layout, dynamic):
    def fn(x, tangent):
        return jvp(_through_views, (x,), (tangent,))

    calls = [(LAYOUTS[layout](device, n), rand(device, n, 5)) for n in (4, 6)[: 1 + dynamic]]
    backend = "inductor" if layout == "gaps" else "aot_eager"
    as_eager(fn, *calls, dynamic=dynamic, backend=backend)


def test_jacfwd_takes_a_slice(device):
    def fn(x):
        return jacfwd(lambda a: a[:, 1:].sin())(x)

    as_eager(fn, (LAYOUTS["gaps"](device, 3),), backend="aot_eager")


@pytest.mark.parametrize("rows", [slice(1, None), slice(None, 4)])
def test_a_tangent_follows_an_update_of_its_slice(device, rows):
    def fn(x, tangent):
        return jvp(lambda a: a.masked_fill_(a > 0, 0.5).permute(1, 0)[:, :-1], (x,), (tangent * 2,))

    as_eager(fn, (rand(device, 5, 5)[rows], rand(device, 4, 5)), backend="aot_eager")


def test_jvp_on_whole_tensors_keeps_its_code():
    def fn(x, tangent):
        return jvp(_through_views, (x,), (tangent,))

    assert keeps_its_code("view.duals", fn, (rand("cpu", 5, 4).t(), rand("cpu", 4, 5)))


TRANSFORMS = {
    "vmap": lambda fn, x: vmap(fn)(x[None]),
    "grad": lambda fn, x: grad(lambda a: fn(a).square().sum())(x),
    "jvp": lambda fn, x: jvp(fn, (x,), (x.cos(),)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_window_can_be_cut_under_a_transform(device, transform):
    def fn(x):
        return TRANSFORMS[transform](lambda a: a[1:].as_strided((2, 2), (1, 2)) * 3, x)

    as_eager(fn, (rand(device, 4, 5),), backend="aot_eager")


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_a_window_under_a_transform_follows_its_inputs_offset(device, backend):
    def fn(x):
        return grad(lambda a: (a.as_strided((3,), (2,), 8) ** 2).sum())(x)

    as_eager(fn, *[(rand(device, 20 + n)[n:],) for n in (3, 5, 6)], backend=backend)


def _overlapping(device):
    pools = [(rand(device, 40), shift) for shift in (1, 4, 6)]
    return [
        (pool[:24].view(4, 6).detach(), pool[shift : shift + 24].view(4, 6).detach())
        for pool, shift in pools
    ]


def _updates_inside_vmap(a, b):
    return vmap(lambda a, b: a.add_(1) * b)(a, b) + 1


def _reads_inside_grad(a, b):
    slope = grad(lambda w: (w * b[1:].sum() * a[:, :2].sum()).sin().sum())(a + 1)
    return a.add_(slope) * b


def _updates_before_vjp_is_used(a, b):
    _, backward = vjp(torch.sin, a + b)
    a.mul_(2)
    return backward(b + 1)


@pytest.mark.parametrize(
    "fn", [_updates_inside_vmap, _reads_inside_grad, _updates_before_vjp_is_used]
)
def test_no_part_ends_inside_a_transform(device, fn):
    as_eager(fn, *_overlapping(device), backend="aot_eager")


def test_a_transform_that_only_reads_shared_memory_is_compiled():
    assert "cos" in "".join(code_of(_reads_inside_grad, *_overlapping("cpu"))[-3:])


def _writes_after_a_turn(a):
    base = a + 1
    base[:].t_().add_(a.sin())
    return base.cumsum(0)


def _writes_to_an_unsafe_piece(a):
    gates = a.sin()
    gates.unsafe_chunk(2, 1)[0].zero_()
    return gates * a


@pytest.mark.parametrize(
    ("transform", "inner"),
    [("grad", _writes_after_a_turn), *((name, _writes_to_an_unsafe_piece) for name in TRANSFORMS)],
)
def test_writes_are_followed_under_a_transform(device, transform, inner):
    as_eager(lambda x: TRANSFORMS[transform](inner, x), (rand(device, 4, 4),), backend="aot_eager")


@pytest.mark.skipif(torch_version() < (2, 13), reason="grad takes no data-dependent size")
def test_a_reshape_under_grad_is_a_view_for_one_row(device):
    def fn(x, keep):
        def inner(a):
            kept = a[keep]
            kept[:, :2].reshape(-1).mul_(0)
            return kept

        return TRANSFORMS["grad"](inner, x)

    calls = [(rand(device, 6, 4), keep) for keep in masks(device, 6, 3, 1)]
    as_eager(fn, *calls, backend="aot_eager")
