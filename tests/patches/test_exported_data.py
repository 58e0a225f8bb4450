"""`.data`, and assignments to buffers, in an exported program."""

import pytest
import torch

import strideguard
from strideguard.patches._infra.demo import rand
from tests.support import line_of


class Model(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.weight = torch.nn.Parameter(torch.linspace(0, 1, 4))
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("last", torch.ones(4))
        self.constant = torch.ones(4)

    def forward(self, x):
        return self.step(self, x)


def reads(model, x):
    return x.sin().data * model.weight.data + model.constant.data


def updates(model, x):
    model.mean.data.lerp_(x.mean(0), 0.5)
    x.data[0] = 1
    return x - model.mean


def in_a_branch(model, x):
    return torch.cond(x.sum() > 0, lambda t: t.data * 2, lambda t: t + 1, (x,))


def clips(model, x):
    model.weight.data = model.weight.data.clamp(max=0.5) * 0.9
    return x * model.weight


def keeps_an_old_view(model, x):
    y, new = x * 2, x.sin().t()
    row = y[0]
    y.data = new
    new.add_(1)
    return y + 1, row + 1


def keeps_the_old_mean(model, x):
    old = model.mean.data
    model.mean.data = x.mean(0)
    return model.mean - old


def returns_the_old_mean(model, x):
    old, model.mean = model.mean[1:], model.mean + x.mean(0)
    return old


def swaps(model, x):
    model.mean, model.last = model.last + x[0], model.mean
    return model.mean - model.last


def agrees(step, strict=False, decomposed=False, make=Model):
    program = torch.export.export(make(step), (rand("cpu", 3, 4),), strict=strict)
    exported = (program.run_decompositions() if decomposed else program).module()
    eager = make(step)
    for _ in range(2):
        ours = rand("cpu", 3, 4)
        theirs = ours.clone()
        with torch.no_grad():
            torch.testing.assert_close((exported(ours), ours), (eager(theirs), theirs))


@pytest.mark.short
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("step", [reads, updates, in_a_branch])
def test_it_is_the_same_memory(step, strict):
    agrees(step, strict, decomposed=True)


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("step", [clips, keeps_an_old_view, returns_the_old_mean, swaps])
def test_an_assignment_is_kept(step, decomposed):
    agrees(step, decomposed=decomposed)


def test_an_assignment_does_not_overwrite_what_is_still_needed():
    agrees(keeps_the_old_mean)


def test_the_gradient_passes_an_assignment_as_in_eager():
    def rounds(model, x):
        y = x * model.weight
        y.data = y.data.round()
        return y.sin()

    x, eager = rand("cpu", 3, 4), Model(rounds)
    exported = torch.export.export(Model(rounds), (x,)).module()
    torch.testing.assert_close(
        *(torch.autograd.grad(m(x).sum(), m.weight) for m in (exported, eager))
    )


@pytest.mark.parametrize("name", ["weight", "constant"])
def test_what_cannot_be_assigned_is_named_and_left_as_it_was(name):
    def step(model, x):
        getattr(model, name).data = x[0].double() if name == "weight" else x[0]
        return x

    model = Model(step)
    with pytest.raises(RuntimeError, match=f"{line_of(step, '.data =')}: in export"):
        torch.export.export(model, (rand("cpu", 3, 4),))
    torch.testing.assert_close(getattr(model, name), getattr(Model(step), name))


def with_an_unset_buffer(step):
    model = Model(step)
    model._buffers = {"table": None, **model._buffers}
    return model


def averages(model, x):
    model.mean = model.mean + x[0]
    return model.mean + model.last


def assigns_the_last(model, x):
    model.last = model.last + x[0]
    return model.last + x


def fills_lazily(model, x):
    if model.table is None:
        model.table = torch.arange(4.0) * 3
    return x + model.table + model.mean


def registers(model, x):
    model.register_buffer("late", x * 2)
    return model.late + model.mean


@pytest.mark.parametrize("step", [averages, assigns_the_last, fills_lazily, registers])
def test_an_assignment_overwrites_no_other_buffer_or_input(step):
    agrees(step, decomposed=True, make=with_an_unset_buffer)


def test_export_leaves_the_buffers_in_their_order():
    model = with_an_unset_buffer(registers)
    torch.export.export(model, (rand("cpu", 3, 4),))
    assert [*model._buffers] == ["table", "mean", "last"]


def tied(how):
    def make(step):
        model = Model(step)
        del model.last
        if how == "constant":
            model.last = model.mean[:]
        elif how == "parameter":
            model.last = torch.nn.Parameter(model.mean)
        else:
            model.register_buffer("last", model.mean if how == "itself" else model.mean[:])
        return model

    return make


def averages_data(model, x):
    with torch.no_grad():
        model.mean.data = model.mean + x[0]
        model.last.add_(1)
    return model.mean + model.last


@pytest.mark.parametrize(
    ("step", "how"),
    [
        *((averages, how) for how in ("itself", "view", "constant", "parameter")),
        (averages_data, "view"),
    ],
)
def test_an_assignment_parts_a_buffer_from_what_shared_its_memory(step, how):
    agrees(step, decomposed=True, make=tied(how))


def test_an_assignment_to_data_reaches_each_name_of_the_buffer():
    def step(model, x):
        model.mean.data = model.mean + x[0]
        return model.last * 2

    agrees(step, make=tied("itself"))


@pytest.mark.parametrize("name", ["mean", "last"])
def test_an_update_that_is_shared_only_in_the_first_call_is_named(name):
    def forward(model, x):
        with torch.no_grad():
            row = getattr(model, name)[:2]
        row.add_(1)
        return averages(model, x)

    model = tied("view")(forward)
    with pytest.raises(RuntimeError, match=f"{line_of(forward, 'add_')}: this updates memory"):
        torch.export.export(model, (rand("cpu", 3, 4),))
    assert model.mean.data_ptr() == model.last.data_ptr()


def accumulates(model, x):
    model.mean += x[0] * model.weight.data.size(0)
    model.last = model.last * 2
    return model.mean, model.last


def test_a_program_that_needs_no_old_value_keeps_its_graph():
    def code():
        program = torch.export.export(Model(accumulates), (rand("cpu", 3, 4),))
        return program.run_decompositions().graph_module.code

    with strideguard.disabled():
        stock = code()
    assert code() == stock
