"""Packages of modules whose tensors share memory."""

import pytest
import torch

from strideguard.patches.alias import tied_state


class Tied(torch.nn.Module):
    def __init__(self, step, cut=lambda pool: (pool, pool[1::2]), registered=True):
        super().__init__()
        self.step, (whole, part) = step, cut(torch.arange(11.0)[3:])
        self.register_buffer("whole", whole)
        (self.register_buffer if registered else self.__setattr__)("part", part)

    def forward(self, x):
        return self.step(self, x)


def updates_the_whole(model, x):
    with torch.no_grad():
        model.whole.add_(1)
    return x * model.part


def updates_the_part(model, x):
    before = model.whole[:4] * x
    model.part.add_(x)
    return before


def unties(model, x):
    model.whole = model.whole + 1
    return x * model.part


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("step", "registered"), [(updates_the_whole, False), (updates_the_part, True), (unties, False)]
)
def test_a_package_keeps_them_tied_as_eager_does(step, registered):
    x, eager = torch.ones(4), Tied(step, registered=registered)
    program = torch.export.export(Tied(step, registered=registered), (x,))
    package = torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package(program))
    for _ in range(3):
        torch.testing.assert_close(package(x), eager(x))


@pytest.mark.parametrize(
    "model", [Tied(lambda m, x: m.whole[:4] * m.part), Tied(updates_the_part, lambda p: p.chunk(2))]
)
def test_those_that_are_only_read_or_lie_apart_keep_their_graph(model):
    module = torch.export.export(model, (torch.ones(4),)).module(check_guards=False)
    assert tied_state._cut_from_one(module) is module
