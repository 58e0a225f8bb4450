"""An exported program on inputs that its example did not show."""

import pytest
import torch

import strideguard
from strideguard.patches import torch_version
from strideguard.patches._infra.demo import masks, rand
from strideguard.patches._infra.probes import sense
from tests.support import as_eager


class Calls(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args):
        return self.fn(*args)


def exported(fn, *args, strict=False):
    return torch.export.export(Calls(fn), args, strict=strict)


NEED_CONTIGUOUS = {
    "view": lambda x: x.contiguous().view(-1) * 2,
    "view_later": lambda x: (x.sin().contiguous() * 2).view(-1),
    "as_strided": lambda x: x.contiguous().as_strided((4,), (2,)) + 1,
    "custom_op": lambda x: sense(x.contiguous()),
    "update": lambda x: x.contiguous()[1:].add_(1) + x[1:],
    "twice": lambda x: x.contiguous().contiguous().view(-1) + x.flatten(),
}


@pytest.mark.short
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", NEED_CONTIGUOUS)
def test_contiguous_stays_for_another_layout(name, strict, device):
    fn = NEED_CONTIGUOUS[name]
    module = exported(fn, rand(device, 3, 5), strict=strict).module()
    for x in (rand(device, 3, 5), rand(device, 5, 3).t()):
        ours, theirs = x.clone(), x.clone()
        torch.testing.assert_close((module(ours), ours), (fn(theirs), theirs))


def test_a_contiguous_that_nothing_needs_leaves_no_node():
    def code():
        fn = lambda x, w: (x.contiguous().sin() @ w.contiguous()).view(-1)  # noqa: E731
        return exported(fn, rand("cpu", 3, 5), rand("cpu", 5, 2)).graph_module.code

    with strideguard.disabled():
        stock = code()
    assert code() == stock


class Remembers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(3, 5))

    def forward(self, x):
        self.last = (x * 2).contiguous()
        return (x + 1).contiguous()


def test_the_result_may_be_assigned_to_a_buffer_or_returned():
    module = torch.export.export(Remembers(), (rand("cpu", 3, 5),)).module()
    x = rand("cpu", 5, 3).t()
    torch.testing.assert_close(module(x), (x + 1).contiguous(), check_stride=True)
    torch.testing.assert_close(module.last, x * 2)


OVER_THE_ROWS = {
    "logsumexp": lambda y: y.logsumexp(0),
    "over_all": lambda y: y.logsumexp((0, 1)),
    "in_cond": lambda y: torch.cond(
        y.sum() > 0, lambda y: y.logsumexp(0), lambda y: y.sum(0), (y,)
    ),
}


@pytest.mark.short
@pytest.mark.parametrize("name", OVER_THE_ROWS)
def test_a_reduction_takes_no_rows(name, device):
    def fn(x, keep):
        return OVER_THE_ROWS[name](x[keep])

    calls = [(rand(device, 5, 4).abs(), keep) for keep in masks(device, 5, 3, 0, 1)]
    as_eager(fn, *calls)
    if name != "in_cond" or torch_version() >= (2, 13):  # before, export takes no such operand
        module = exported(fn, *calls[0]).module()
        for args in calls:
            torch.testing.assert_close(module(*args), fn(*args))


def test_a_reduction_over_no_rows_has_eagers_gradient(device):
    calls = [(rand(device, 5, 4, grad=True), keep) for keep in masks(device, 5, 3, 0)]
    as_eager(lambda x, keep: x[keep].logsumexp(0).exp(), *calls)


def packaged(fn, x, strict=False, decomposed=False):
    program = exported(fn, x, strict=strict)
    program = program.run_decompositions() if decomposed else program
    return torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package(program))


WINDOWS = {
    "in the caller's memory": lambda x: x.as_strided((2, 2), (3, 1)) * 2,
    "after an elementwise op": lambda x: x.sin().as_strided((2, 2), (3, 1)) * 2,
    "written through": lambda x: x.as_strided((2, 2), (3, 1)).mul_(2) + 1,
    "by its strides": lambda x: x.as_strided((3,), (sum(x.stride()),)) * 2,
    "after contiguous": lambda x: x.contiguous().as_strided((2, 2), (3, 1)) * 2,
}


@pytest.mark.sampled
@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", WINDOWS)
def test_a_packages_window_is_eagers_on_another_layout(name, strict, device):
    package, x = packaged(WINDOWS[name], rand(device, 3, 4), strict), rand(device, 4, 3).t()
    ours, eagers = x.clone(), x.clone()
    torch.testing.assert_close((package(ours), ours), (WINDOWS[name](eagers), eagers))


def test_a_package_refuses_a_layout_for_which_its_window_would_be_wrong(device, capfd):
    def fn(x):
        return x.sin().as_strided((2, 2), (3, 1)) * 2

    package = packaged(fn, x := rand(device, 3, 4), strict=False)
    torch.testing.assert_close(package(x), fn(x))
    with pytest.raises(RuntimeError) as error:
        package(rand(device, 3, 8)[:, ::2])
    assert "Call .contiguous() before it" in str(error.value) + capfd.readouterr().err


@pytest.mark.parametrize("name", ["in the caller's memory", "by its strides"])
def test_decomposing_a_program_keeps_what_is_known_of_its_windows(name, device):
    package = packaged(WINDOWS[name], rand(device, 3, 4), decomposed=True)
    x = rand(device, 4, 3).t()
    torch.testing.assert_close(package(x), WINDOWS[name](x))


AT_AN_OFFSET = {
    "literal": lambda x: x[1:].as_strided((2, 2), (3, 1), 6) * 2,
    "by its offset": lambda x: x.as_strided((2, 2), (3, 1), x.storage_offset() + 1) * x.sum(),
    "in new memory": lambda x: x.sin().as_strided((2, 2), (3, 1), 1) * 2,
}


@pytest.mark.sampled
@pytest.mark.parametrize("name", AT_AN_OFFSET)
def test_a_packages_window_is_eagers_at_another_offset(name, device):
    slices = [rand(device, 60)[at : at + 9].view(3, 3) for at in (16, 0, 32)]
    package = packaged(AT_AN_OFFSET[name], slices[0])
    for x in slices:
        torch.testing.assert_close(package(x), AT_AN_OFFSET[name](x))


def test_a_strict_package_returns_a_scatter_into_any_slice(device):
    def fn(x):
        return x.select_scatter(x[0] * 2, 0, 1)

    package, x = packaged(fn, rand(device, 9, 4)[6:], strict=True), rand(device, 3, 4)
    torch.testing.assert_close(package(x), fn(x))


def test_a_package_refuses_an_offset_at_which_its_window_would_be_wrong(device, capfd):
    def fn(x):
        return x.as_strided((2, 2), (3, 1), 2) * x.sum()

    package = packaged(fn, x := rand(device, 3, 4))
    torch.testing.assert_close(package(x), fn(x))
    with pytest.raises(RuntimeError) as error:
        package(rand(device, 4, 4)[1:])
    assert "Add .storage_offset()" in str(error.value) + capfd.readouterr().err


@pytest.mark.parametrize("other", [lambda x: x.view(4, 4)[1:], lambda x: x[:12].view(4, 3).t()])
def test_a_window_in_a_branch_refuses_only_its_own_input(other, device):
    def window(x, y):
        return x.as_strided((2, 2), (3, 1), 2) * y.sum()

    def fn(x, y):
        return torch.cond(y.sum() > -99, window, lambda x, y: x.new_ones(2, 2), (x, y))

    x, moved = rand(device, 3, 4), other(rand(device, 16))
    path = torch._inductor.aoti_compile_and_package(exported(fn, x, x + 1))
    package = torch._inductor.aoti_load_package(path)
    torch.testing.assert_close(package(x, moved), window(x, moved))
    with pytest.raises(RuntimeError):
        package(moved, x)


def test_a_reshape_that_infers_a_size_beside_a_data_dependent_one(device):
    def fn(x, keep):
        rows = x[keep].transpose(2, 3)
        return rows.reshape(rows.size(0), 3, -1, 1)[:, :, 1:]

    as_eager(fn, *[(rand(device, 8, 3, 4, 4), keep) for keep in masks(device, 8, 4, 1)])


def reads_first(target, source):
    target.copy_(source.flip(0) * 2)
    return target + 1


def reads_last(target, source):
    target.mul_(2)
    return source + 1


def reads_around(target, source):
    before = source * 2
    target.mul_(2)
    return before + source


PLACES = {
    "apart": lambda pool: (pool[:6], pool[6:12]),
    "in turns": lambda pool: (pool[:12:2], pool[1:13:2]),
    "the same": lambda pool: (pool[:6], pool[:6]),
    "one element": lambda pool: (pool[:6], pool[5:11]),
    "with gaps": lambda pool: (pool[:12:2], pool[2:14:2]),
}
REFUSED = {
    reads_first: [],
    reads_last: ["with gaps"],
    reads_around: ["the same", "one element", "with gaps"],
}


@pytest.mark.sampled
@pytest.mark.parametrize(("fn", "stored"), [*((fn, False) for fn in REFUSED), (reads_last, True)])
def test_a_package_on_inputs_that_overlap_is_right_or_refuses_at_once(fn, stored, device, tmp_path):
    program = exported(fn, rand(device, 6), rand(device, 6))
    if stored:
        torch.export.save(program.run_decompositions(), tmp_path / "program.pt2")
        program = torch.export.load(tmp_path / "program.pt2")
    package = torch._inductor.aoti_load_package(torch._inductor.aoti_compile_and_package(program))
    for name, cut in PLACES.items():
        ours = rand(device, 14)
        theirs = ours.clone()
        if name in REFUSED[fn]:
            with pytest.raises(RuntimeError):
                package(*cut(ours))
        else:
            torch.testing.assert_close(package(*cut(ours)), fn(*cut(theirs)), msg=name)
        torch.testing.assert_close(ours, theirs, msg=name)


@pytest.mark.short
@pytest.mark.parametrize("fn", [reads_first, reads_last])
def test_a_decomposed_program_refuses_an_overlap_only_if_it_would_show(fn, device):
    module = exported(fn, rand(device, 6), rand(device, 6)).run_decompositions().module()
    for name, cut in PLACES.items():
        ours = rand(device, 14)
        theirs = ours.clone()
        if fn is reads_last and name in REFUSED[reads_around]:
            with pytest.raises(RuntimeError, match="updates input 0 while it still needs input 1"):
                module(*cut(ours))
        else:
            torch.testing.assert_close(module(*cut(ours)), fn(*cut(theirs)), msg=name)
        torch.testing.assert_close(ours, theirs, msg=name)
    apart = PLACES["apart"](rand(device, 14))
    want = fn(*map(torch.clone, apart))
    torch.testing.assert_close(torch.compile(module, backend="eager", fullgraph=True)(*apart), want)


@pytest.mark.short
@pytest.mark.parametrize("strict", [False, True])
def test_one_tensor_may_be_the_example_of_several_inputs(strict, device):
    model = Calls(lambda a, rest: a - 2 * rest[0] + 4 * rest[1] * model.scale)
    model.register_buffer("scale", rand(device, 4))
    x = rand(device, 4)
    module = torch.export.export(model, (x, [x, model.scale]), strict=strict).module()
    a, *rest = rand(device, 3, 4)
    torch.testing.assert_close(module(a, rest), model(a, rest))


def test_dynamic_shapes_that_are_given_by_tensor_reach_each_of_its_inputs():
    x, shapes = rand("cpu", 4), torch.export.ShapesCollection()
    shapes[x] = {0: torch.export.Dim("rows")}
    module = torch.export.export(Calls(torch.sub), (x, x), dynamic_shapes=shapes).module()
    a, b = rand("cpu", 2, 7)
    torch.testing.assert_close(module(a, b), a - b)
