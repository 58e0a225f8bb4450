"""Views, and writes through them, where strides depend on the data as well as sizes."""

import itertools

import pytest
import sympy
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.functions import FloorDiv, Max, Min

from strideguard.patches import torch_version
from strideguard.patches._analysis.bounds import proven
from strideguard.patches._infra.demo import masks, rand
from tests.support import as_eager, keeps_its_code, same

slices_keep_their_sizes = pytest.mark.skipif(
    torch_version() < (2, 12), reason="each slice gets a new unbacked size"
)


def pairs(rows):
    return rows[:, None] - rows


def on_kept_rows(fn, device, *counts, grad=False):
    x = rand(device, 6, 4, grad=grad)
    calls = [(x, keep) for keep in masks(device, 6, *counts)]
    return lambda x, keep: fn(x[keep]), *calls


MERGES = {
    "view": lambda y: pairs(y).permute(2, 0, 1).view(4, -1) * 2,
    "view_of_a_slice": lambda y: pairs(y)[..., :3].view(len(y) ** 2, 3) * 2,
    "returned_reshape": lambda y: pairs(y)[..., 0].reshape(-1),
    "window_on_a_reshape": lambda y: pairs(y).movedim(2, 0).flatten(1).as_strided((3,), (1,)) * 2,
    "column": lambda y: y.t().contiguous()[:, 0],
}


@pytest.mark.parametrize("name", MERGES)
def test_dimensions_merge_as_in_eager(name, device):
    same(*on_kept_rows(MERGES[name], device, 4, 2))


def test_a_write_through_merged_dimensions_at_every_size(device):
    def fn(y):
        distances = pairs(y)
        distances.permute(2, 0, 1).view(4, len(y) ** 2)[1].zero_()
        return distances

    as_eager(*on_kept_rows(fn, device, 4, 1, 0, grad=True))


def test_dimensions_with_a_gap_between_them_do_not_merge(device):
    same(*on_kept_rows(lambda y: pairs(y)[:, ::2, 0].reshape(-1), device, 5, 3))


SLICES = {
    "last_step": lambda y: (y * y.new_tensor([[[2]], [[3]]]))[:, -1:].view(-1, 4) * 2,
    "from_both_ends": lambda y: y[-3:][1:][:-1].cumsum(-1),
    "second_half": lambda y: pairs(y)[len(y) // 2 :].cumsum(-1),
    "steps": lambda y: y[1::2][1:].roll(1, 0),
}


@slices_keep_their_sizes
@pytest.mark.sampled
@pytest.mark.parametrize("name", SLICES)
def test_slices_of_any_length(name, device):
    as_eager(*on_kept_rows(SLICES[name], device, 6, 2, 1))


WRITES = {
    "diagonal": lambda scores: scores.diagonal().zero_(),
    "every_other": lambda scores: scores[::2, ::2].mul_(3),
    "slice_of_a_slice": lambda scores: scores[1:][:, :-1][1:].add_(1),
    "whole": lambda scores: scores.t().copy_(scores.sin()),
}


@slices_keep_their_sizes
@pytest.mark.sampled
@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_a_square_that_may_be_empty(name, device):
    def fn(y):
        scores = y @ y.t()
        WRITES[name](scores)
        return scores

    as_eager(*on_kept_rows(fn, device, 4, 1, 0, grad=name != "whole"))


@pytest.mark.parametrize("patch", ["view.merged_dims", "view.nested_slices", "view.empty_scatter"])
def test_a_program_that_torch_can_follow_keeps_its_code(patch):
    def fn(y):
        y[:, 1:].add_(1)
        return y[1:].t().reshape(-1) * 2

    assert keeps_its_code(patch, *on_kept_rows(fn, "cpu", 4))


def test_what_is_proven_holds_at_every_size():
    env = ShapeEnv()
    with env.ignore_fresh_unbacked_symbols():
        size = env.create_unbacked_symint()
    torch._check(size >= 0)
    n = size.node.expr
    rest, last = n - Min(2, n), n - Max(0, n - 1)
    sizes = [sympy.S.Zero, sympy.S.One, n, rest, last, n * rest, FloorDiv(rest + 1, 2), -last]
    for a, b in itertools.permutations(sizes, 2):
        for question in (a < b, a <= b):
            answers = {bool(question.subs(n, value)) for value in range(8)}
            assert proven(question, env) is None or {proven(question, env)} == answers, question
    assert proven(n * rest < 0, env) is False and proven(last <= 1, env) is True
