"""Programs that stock torch gets right cost no more compiles, copies or memory with the patches."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import aot_function, make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

import strideguard
from strideguard.base import edit
from strideguard.checks.demos import symptom
from strideguard.patches._infra.demo import masks, ops, rand
from tests.support import DOUBLE, as_eager, code_of, define, same


def written_window(x):
    x.as_strided((2, 2), (5, 1), 3).mul_(2)
    return x + 1


def written_overlap(x):
    x.unfold(0, 4, 2)[1].neg_()
    return x + 1


def window_in_a_branch(x):
    window = lambda y: y.as_strided((4,), (2,), 1) * 2  # noqa: E731
    if not torch.compiler.is_compiling():
        return window(x)
    return torch.cond(x.abs().sum() > 0, window, lambda y: y[:4] * 2, (x,))


SLICED = {
    "read": lambda x: x.as_strided((7, 4), (2, 1), 0).sum(1) + x[:7],
    "read_after_an_update": lambda x: x.mul_(2).as_strided((7, 4), (2, 1), 5).sum(1),
    "written_window": written_window,
    "written_overlap": written_overlap,
    "written_unfold": lambda x: x.unfold(0, 4, 6).mul_(3) + 1,
    "in_a_branch": window_in_a_branch,
}


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
@pytest.mark.parametrize("name", SLICED)
def test_compiles_do_not_grow_with_the_number_of_slices(name, backend, device):
    torch._dynamo.reset()
    fn, counter = SLICED[name], CompileCounterWithBackend(backend)
    compiled = torch.compile(fn, backend=counter, fullgraph=True)
    for start in range(0, 400, 16):
        ours = rand(device, 400 + start)
        theirs = ours.clone()
        got, want = compiled(ours[start : start + 16]), fn(theirs[start : start + 16])
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(ours, theirs)
    assert counter.frame_count <= (1 if backend == "eager" else 2)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_the_gradient_of_a_window_is_right_for_every_slice(backend, device):
    def fn(x):
        return x.as_strided((3, 4), (2, 1), 12).square()

    torch._dynamo.reset()
    counter, stream = CompileCounterWithBackend(backend), rand(device, 40, grad=True)
    compiled = torch.compile(fn, backend=counter, fullgraph=True)
    for start in range(2, 12):
        grads = (
            torch.autograd.grad(f(stream[start : start + 20]).sum(), stream) for f in (compiled, fn)
        )
        torch.testing.assert_close(*grads)
    assert counter.frame_count == 2


HANDED = []


def _look(x):
    HANDED.append(x.untyped_storage())
    return x.contiguous() + x.is_contiguous()


look = define("(Tensor x) -> Tensor", _look, lambda x: x.new_empty(x.shape))
UPDATES = {
    "then_an_op": lambda x, y: look(x.mul_(y)),
    "an_op_between": lambda x, y: look(x.mul_(y)) + look(x.add_(y)),
    "returned": lambda x, y: x.mul_(y).add_(1),
    "unfold": lambda x, y: x.unfold(-1, 4, 4).mul_(2) + 1,
    "unfold_with_gaps": lambda x, y: x.unfold(-1, 4, 6).mul_(2) + 1,
    "unfold_of_halves": lambda x, y: x.unfold(-1, 2, 4).mul_(2) + 1,
    "window_before": lambda x, y: (x.as_strided((7, 4), (2, 1)).sum(1), x.mul_(y))[0],
    "window_after": lambda x, y: x.mul_(y).as_strided((7, 4), (2, 1)).sum(1),
    "copy_then_an_op": lambda x, y: look(x.copy_(y)),
}
SLICES = {"rows": lambda big: big[5:6, 4000:], "columns": lambda big: big[:, 9:10]}


@pytest.mark.parametrize("where", SLICES)
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("name", UPDATES)
def test_updating_a_slice_takes_no_memory_of_the_buffers_size(name, backend, where):
    if (name, backend) == ("copy_then_an_op", "aot_eager"):
        pytest.skip("stock torch's own aten.copy clones the whole storage")
    torch._dynamo.reset()
    fn, ours = UPDATES[name], rand("cpu", 8, 4096, 16)
    theirs, y = ours.clone(), torch.randn_like(SLICES[where](ours))
    compiled = torch.compile(fn, backend=backend, fullgraph=True)
    compiled(SLICES[where](ours.clone()), y)
    HANDED.clear()
    with torch.profiler.profile(profile_memory=True) as profile:
        got = compiled(SLICES[where](ours), y)
    others = [each.nbytes() for each in HANDED if each.data_ptr() != ours.data_ptr()]
    assert max([0, *others, *(e.cpu_memory_usage for e in profile.events())]) < ours.nbytes / 50
    want = fn(SLICES[where](theirs), y)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(got, want)


def test_an_old_value_that_is_still_read_is_not_overwritten(device):
    sense = ops().sense

    def fn(x):
        old = x.clone()
        return sense(x.mul_(2)) + old, sense(x.add_(1)) * old

    ours = rand(device, 6, 12)
    theirs = ours.clone()
    torch.testing.assert_close(torch.compile(fn)(ours[:, ::2]), fn(theirs[:, ::2]))
    torch.testing.assert_close(ours, theirs)


def copies(gm):
    names = [str(node.target) for node in gm.graph.nodes]
    return sorted(name for name in names if "clone" in name or "copy" in name)


def aot_copies(fn, make, keep_mutations):
    found = []

    def backend(gm, _):
        found.extend(copies(gm))
        return gm

    torch._dynamo.reset()
    args = make()
    options = {"fw_compiler": backend, "keep_inference_input_mutations": keep_mutations}
    torch.compile(fn, backend=aot_autograd(**options), fullgraph=True)(*args)
    return found


def two_slices(a, b):
    a.mul_(2)
    b.add_(1)
    return a + b


def two_columns(x):
    y = x.sin()
    y[:, :2] *= 2
    y[:, 2:4] += 1
    return y


def _columns():
    return [rand("cpu", 4, 6)[:, :2] for _ in range(2)]


HEALTHY = {
    "two_slices": (two_slices, _columns),
    "two_columns": (two_columns, lambda: [rand("cpu", 4, 6)]),
    "two_columns_in_training": (two_columns, lambda: [rand("cpu", 4, 6, grad=True)]),
    "update_of_a_transpose": (lambda x: x.sin().cumsum_(0).sum(1), lambda: [rand("cpu", 4, 6).t()]),
    "window_then_update": (UPDATES["window_before"], lambda: [rand("cpu", 64)[8:24], 0.5]),
}


@pytest.mark.parametrize("keep_mutations", [False, True])
@pytest.mark.parametrize("name", HEALTHY)
def test_an_aot_graph_gains_no_copy(name, keep_mutations):
    patched = aot_copies(*HEALTHY[name], keep_mutations)
    with strideguard.disabled():
        assert patched == aot_copies(*HEALTHY[name], keep_mutations)


class Attention(torch.nn.Module):
    def forward(self, q, k):
        return F.scaled_dot_product_attention(q, k, k, enable_gqa=True)


def _transformer():
    return torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()


def _convolutions():
    nn = torch.nn
    layers = nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.LogSigmoid(), nn.Upsample(scale_factor=2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()).eval()


EXPORTED = {
    "grouped_query_attention": lambda: (
        Attention(),
        (torch.randn(2, 8, 5, 16), torch.randn(2, 2, 5, 16)),
    ),
    "transformer": lambda: (_transformer(), (torch.randn(2, 5, 16),)),
    "channels_last": lambda: (_convolutions(), (rand("cpu", 2, 4, 6, 6, last=True),)),
}


@pytest.mark.parametrize("name", EXPORTED)
def test_a_decomposed_export_gains_no_copy(name):
    model, args = EXPORTED[name]()
    patched = torch.export.export(model, args).run_decompositions()
    with strideguard.disabled():
        stock = torch.export.export(model, args).run_decompositions()
    assert len(copies(patched.graph_module)) <= len(copies(stock.graph_module))
    got, want = patched.module()(*args), model(*args)
    torch.testing.assert_close(got, want, check_stride=True)


def test_a_copy_stays_where_something_can_tell():
    sense = ops().sense
    tellers = [sense, lambda y: y.t().view(-1), lambda y: y, lambda y: sense(y + 1)]
    for tell in tellers:

        def fn(x, tell=tell):
            return tell(x.sin().cumsum_(0))

        torch._dynamo.reset()
        x = rand("cpu", 4, 6).t()
        got = torch.compile(fn, backend="aot_eager", fullgraph=True)(x)
        torch.testing.assert_close(got, fn(x), check_stride=True)


def _unbacked_image(mode):
    rows = mode.shape_env.create_unbacked_symint()
    torch._check(rows >= 0)
    return torch.empty(rows, 3, 4, 4)


def test_a_guess_on_one_thread_answers_no_guard_on_another():
    def trace(_):
        with FakeTensorMode(shape_env=ShapeEnv()) as mode:
            x = _unbacked_image(mode)
            for _ in range(30):
                x.detach()
                with pytest.raises(GuardOnDataDependentSymNode):
                    bool(x.size(0) > 5)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        list(ThreadPoolExecutor(4).map(trace, range(4)))
    finally:
        sys.setswitchinterval(interval)


def test_a_guard_error_names_the_place_that_it_does_on_stock():
    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        rows = _unbacked_image(mode).size(0)
        with pytest.raises(GuardOnDataDependentSymNode, match=r"Caused by: .*test_no_harm.py"):
            bool(rows > 5)


@pytest.mark.parametrize(
    "name", ["conv.followers", "conv.lowering", "view.branches", "view.reshape", "view.unfold"]
)
def test_no_patch_writes_to_torch_while_it_is_active(name, monkeypatch):
    made_by = []
    apply = edit.Edit.apply

    def spy(self):
        made_by.append(sys._getframe(2).f_globals["__name__"])
        apply(self)

    monkeypatch.setattr(edit.Edit, "apply", spy)
    assert symptom(name, "cpu", strideguard.activation.registry.wanted()) is None
    assert made_by and not [module for module in made_by if ".patches." in module]


def test_compiled_autograd_trains_as_on_stock_torch(device):
    def trained():
        torch._dynamo.reset()
        torch._dynamo.compiled_autograd.reset()
        weight, counter = (
            rand(device, 4, 4).requires_grad_(),
            CompileCounterWithBackend("aot_eager"),
        )
        with torch._dynamo.config.patch(compiled_autograd=True):
            step = torch.compile(lambda x: (x @ weight).sin().sum().backward(), backend=counter)
            step(rand(device, 3, 4))
        return weight.grad, counter.frame_count

    patched = trained()
    torch.manual_seed(0)
    with strideguard.disabled():
        torch.testing.assert_close(patched, trained())


def test_dynamo_compiles_no_frame_of_a_patch():
    def with_fakes(x):
        with FakeTensorMode() as mode:
            mode.from_tensor(x).view(-1)

    def fn(x):
        torch._dynamo.graph_break()
        torch._dynamo.disable(with_fakes, recursive=False)(x)
        return x + 1

    torch._dynamo.reset()
    torch.compile(fn, backend="eager")(torch.ones(2, 3))
    seen = [ref() for ref in torch._dynamo.convert_frame.input_codes.seen]
    assert fn.__code__ in seen
    assert not [code for code in seen if code and "strideguard/patches" in code.co_filename]


def test_a_copy_that_is_folded_into_a_constant_is_no_copy_any_more(device):
    def fn(x):
        y = x[:, ::2].diagonal_scatter(x[:3, 0]).fill_(3)
        return F.logsigmoid(y.relu()[:, ::2])

    same(fn, (rand(device, 6, 4).t(),))


def test_an_updated_slice_that_is_returned_is_not_copied_for_its_offset():
    graphs = []
    keep = lambda gm, _: graphs.append(gm) or make_boxed_func(gm)  # noqa: E731
    aot_function(lambda x: x.add_(1), keep)(rand("cpu", 2, 4)[1])
    assert "copy" not in graphs[0].code


@pytest.mark.short
def test_a_graph_that_is_specialised_at_run_time():
    torch._dynamo.reset()
    fn, x = torch.compile(lambda x: x * 2, backend="aot_eager"), rand("cpu", 5)
    torch._dynamo.mark_dynamic(x, 0, specialize_on=[lambda n: n == 8])
    for each in (x, rand("cpu", 8)):
        torch.testing.assert_close(fn(each), each * 2)


def _decode(state):
    state.add_(1)
    return torch.arange(24.0, device=state.device).view(2, 3, 4)


def _fake_decode(state):
    return state.new_empty([torch.library.get_ctx().new_dynamic_size() for _ in range(3)])


decode = define("(Tensor(a!) state) -> Tensor", _decode, _fake_decode)
AFTER_DECODING = {
    "returned": lambda y: y,
    "permuted": lambda y: (y * 2).permute(2, 0, 1),
    "computed": lambda y: y.permute(2, 0, 1).sin(),
    "observed": lambda y: look(y.transpose(0, 1) + 1),
}


@pytest.mark.short
@pytest.mark.parametrize("name", AFTER_DECODING)
def test_a_custom_op_that_mutates_may_return_data_dependent_sizes(name, device):
    def fn(state):
        return AFTER_DECODING[name](decode(state))

    torch._dynamo.reset()
    got = torch.compile(fn, fullgraph=True)(rand(device, 3))
    torch.testing.assert_close(got, fn(rand(device, 3)), check_stride=True)


def test_an_updated_clone_of_a_slice_is_not_returned_as_that_slice(device):
    def fn(x):
        y = x.clone()
        y.copy_(y @ y)
        x.copy_(y)
        return y

    same(fn, (rand(device, 5, 4)[1:].t(),))


def scatter_into_a_clone(x, weight):
    x.copy_(x.sin()).cumsum_(0)
    y = x.t().clone()
    y.index_put_((weight[0].argmax()[None],), y[1] * 2)
    return x * weight, y


def op_after_two_updates(x, weight):
    old = x.fill_(2).copy_(x) * 1
    DOUBLE(x[1:])
    return old * weight, x.t()


def op_after_a_whole_and_a_part(x, weight):
    x.fill_(2)[0].zero_()
    old = x * 1
    DOUBLE(x[1:])
    return old * weight, x.t()


def op_after_a_transpose(x, weight):
    x.t().tril_()
    DOUBLE(x[1:])
    return x * weight


def op_after_a_transpose_and_a_copy(x, weight):
    x.t().tril_()
    DOUBLE(x.copy_(x)[1:])
    return x * weight


def op_on_a_clone_after_a_foreach(x, weight):
    torch._foreach_mul_([x], 2.0)
    DOUBLE(y := x.clone())
    return x * weight, y


def op_on_a_clone_after_a_scatter(x, weight):
    x.copy_(x.clone()).index_put_((weight[0].argmax()[None],), x[1] * 2)
    DOUBLE(y := x.clone())
    return x * weight, y


def op_before_it_is_saved(x, weight):
    x[0].zero_()
    DOUBLE(x.copy_(x)[1:])
    return x * weight


@pytest.mark.sampled
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        scatter_into_a_clone,
        op_after_two_updates,
        op_after_a_whole_and_a_part,
        op_before_it_is_saved,
        op_after_a_transpose,
        op_after_a_transpose_and_a_copy,
        op_on_a_clone_after_a_foreach,
        op_on_a_clone_after_a_scatter,
    ],
)
def test_a_slice_may_be_updated_several_times(fn, grad, device):
    slices = [rand(device, 60).as_strided((4, 4), *at) for at in [((1, 4), 8), ((7, 1), 14)]]
    as_eager(fn, *[(x, rand(device, 4, 4, grad=grad)) for x in slices])


@pytest.mark.parametrize("cut", [slice(2), slice(1, None), slice(None, None, 2)], ids=str)
def test_rows_of_a_result_of_a_data_dependent_length_are_a_view_of_it(cut, device):
    def fn(x, keep):
        y = x.narrow(0, 0, 8 - keep.sum().item()) * 2
        return y, y[cut]

    same(fn, *[(rand(device, 4, 8).t(), keep) for keep in masks(device, 8, 3, 7, 8)])


def test_a_piece_of_a_restrided_copy_is_updated_in_place(device):
    def fn(x):
        piece = torch.cat([x]).chunk(2, 1)[1]
        piece.expand(2, *piece.shape).fill_(2)
        return piece

    same(fn, (rand(device, 6, 4).t(),))


@pytest.mark.parametrize("view", [torch.detach, torch.t])
def test_an_op_clones_a_slice_that_was_overwritten_through_a_view(view, device):
    def fn(x, w):
        x.add_(1)
        view(x).copy_(x.clone() * w)
        kept = x.select_scatter(x[:, 0], 1, 1)
        DOUBLE(x)
        return kept

    as_eager(fn, (rand(device, 30)[5:21].view(4, 4), rand(device, 4, 4)))


def test_an_op_updates_a_scatter_of_a_slice(device):
    def fn(x):
        y = x.diagonal_scatter(x.diagonal().flip(0))
        DOUBLE(y)
        return y + 1

    as_eager(fn, (rand(device, 40)[23:31].view(2, 4).t(),))


def test_another_backend_returns_a_scatter_of_a_piece_in_training(device):
    def fn(x):
        piece = x.chunk(2, 1)[1]
        return piece.slice_scatter(piece[:1], 0, 1, 2)

    as_eager(fn, (rand(device, 4, 4, grad=True),), backend="aot_eager")


def test_backward_sees_an_unseen_update_of_what_eager_saves_in_a_graph_of_parts(device):
    def fn(x, y):
        waves = x.sin()
        y.data.mul_(2)
        return waves

    pools = [rand(device, 12) for _ in range(3)]
    pairs = [(pool[:8], pool[n : n + 8]) for n, pool in enumerate(pools, 1)]
    as_eager(fn, *[tuple(x.detach().requires_grad_() for x in pair) for pair in pairs])


def test_an_op_updates_rows_of_a_scatter_with_gaps_that_was_copied_onto_itself(device):
    def fn(x):
        y = x.slice_scatter(x[:1], 0, 1, 2)
        y.detach().copy_(y)
        DOUBLE(y[1:])
        x[0].zero_()
        return y

    same(fn, (rand(device, 40).as_strided((4, 4), (8, 2), 6),))


def test_the_clone_of_a_scatter_reads_nothing_before_its_buffer():
    def fn(x):
        y = x.slice_scatter(x[:1] * 2, 0, 1, 2)
        old = y.clone()
        DOUBLE(y)
        return old @ y

    x = rand("cpu", 1040).as_strided((4, 4), (8, 2), 1000)
    as_eager(fn, (x,))
    assert not re.search(r"\(-1000L?\)", "".join(code_of(fn, (x,))))
