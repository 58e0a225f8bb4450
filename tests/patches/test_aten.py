import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchgen
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from strideguard.activation.selection import DEFAULT
from strideguard.base.layouts import lies_in
from strideguard.compare import fakes
from strideguard.patches._infra.demo import masks, ops, rand
from strideguard.patches.aten import _iterator as iterator
from strideguard.patches.aten import _layouts as layouts
from strideguard.patches.aten import tiled_add
from strideguard.patches.aten._table import ANY_DEVICE
from strideguard.tensors.derived import derive
from tests.support import allocations, code_of, keeps_its_code, same

ADD = torch.ops.aten.add.Tensor


def test_the_follows_rule_is_what_tensor_iterator_does():
    hypothesis = pytest.importorskip("hypothesis")
    st = hypothesis.strategies

    @st.composite
    def operands(draw):
        shape = draw(st.lists(st.integers(1, 3), min_size=2, max_size=4))
        made = []
        for _ in range(2):
            own = [draw(st.sampled_from([n, n, 1])) for n in shape[draw(st.integers(0, 1)) :]]
            step = draw(st.integers(1, 2))
            wide = torch.empty_permuted(
                [n * step for n in own], draw(st.permutations(range(len(own))))
            )
            made.append(wide[(slice(None, None, step),) * len(own)])
        return made

    @hypothesis.settings(max_examples=300, derandomize=True, deadline=None, database=None)
    @hypothesis.given(operands())
    def holds(inputs):
        result = torch.add(*inputs)
        assert lies_in(result, layouts.follows()(layouts.Call(ADD, inputs, {}), result))
        x = inputs[0]
        for used, real, scalar in [
            (inputs, result, False),
            ([x], x.sin(), False),
            ([x], x + 1, True),
        ]:
            assert tuple(iterator.elementwise_strides(used, real, scalar)) == real.stride()

    holds()


def test_indexing_has_eagers_strides():
    chance = random.Random(0)

    def zeros(shape, dtype):
        order, step = chance.sample(range(len(shape)), len(shape)), chance.randint(1, 2)
        wide = torch.empty_permuted([n * step for n in shape], order, dtype=dtype).zero_()
        return wide[(slice(None, None, step),) * len(shape)]

    for _ in range(150):
        shape, picks = (chance.choices([1, 2, 3], k=chance.randint(1, n)) for n in (4, 2))
        x, last = zeros(shape, torch.float32), chance.randrange(len(shape))
        indices = [chance.choice([None, zeros(picks, torch.long)]) for _ in range(last)]
        args = x, [*indices, zeros(picks, torch.long)]
        op = torch.ops.aten.index.Tensor
        assert fakes.first_difference(op, args, {}, op(*args), formats=True) is None


def test_a_rule_for_any_device_has_one_source_for_cpu_and_cuda():
    text = (
        Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    ).read_text()
    entries = {entry.partition("(")[0]: entry for entry in text.split("\n- func: ")[1:]}
    for name in ANY_DEVICE:
        lines = [line.strip() for line in entries[name].splitlines()]
        shared = any({"CPU", "CUDA"} <= set(line.split(":")[0].split(", ")) for line in lines)
        own_kernel = any(line.startswith(("CPU:", "CUDA:")) for line in lines)
        above_devices = any(
            line.startswith(("structured_delegate", "CompositeExplicitAutograd")) for line in lines
        )
        composite = "dispatch:" not in lines
        assert (shared or above_devices or composite) and not own_kernel, name


BUILTINS = {
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "nearest_1d": lambda x: F.interpolate(x[0].permute(2, 0, 1), scale_factor=2.0),
    "batch_norm": lambda x: F.batch_norm(x.transpose(0, 3), None, None, training=True),
    "logsigmoid": F.logsigmoid,
    "roll": lambda x: x.roll(1, 2),
    "roll_twice": lambda x: x.roll((1, -2), (1, -1)),
    "roll_full_circle": lambda x: x.roll(3, 2),
    "roll_flat": lambda x: x.roll(1),
    "logical_and": lambda x: torch.logical_and(x[:, :, :1], x[:1]),
    "fmax": lambda x: torch.fmax(x, x.contiguous()),
    "cat_of_unit_dimensions": lambda x: torch.cat([x[:, :, :1, :1] + 1] * 2, 3),
    "one_channel": lambda x: F.conv2d(x[:, :1].sin(), x.new_ones(2, 1, 2, 2)),
    "quantize": lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
    "idle_dropout": lambda x: F.dropout(x[:, ::2], training=False),
    "rrelu": F.rrelu,
    "max_pool1d": lambda x: F.max_pool1d(x[0].permute(1, 0, 2), 2),
    "grid_sample": lambda x: F.grid_sample(x, x[..., :2], align_corners=False),
    "unique": lambda x: torch.unique(x[0, 0], dim=1),
    "replicate_pad_backward": lambda x: torch.ops.aten.replication_pad2d_backward(
        x.contiguous(), x, [0] * 4
    ),
    "argsort_out": lambda x: torch.argsort(x, stable=True, out=x.new_empty(x.shape).long()),
    "msort_out": lambda x: torch.msort(x, out=x.new_empty(x.shape)),
    "one_hot": lambda x: F.one_hot((x > 0).long(), 3),
    "scatter_on_one_value": lambda x: x[0, 0, 0, :1].expand(6).slice_scatter(x[0, 0, 0, :2], end=2),
    "dropout_backward": lambda x: torch.ops.aten.native_dropout_backward(x, x > 0, 2.0),
}


@pytest.mark.parametrize("layout", ["permuted", "channels_last", "stepped"])
@pytest.mark.parametrize("name", BUILTINS)
def test_fake_and_decomposition_have_eagers_strides(name, layout):
    if name == "quantize" and not torch.ops.aten.quantize_per_tensor.default.py_kernels:
        pytest.skip("this torch has no fake for it")
    x = derive(torch.randn(2, 4, 3, 6), layout)
    assert fakes.first_difference(BUILTINS[name], (x,), {}, BUILTINS[name](x)) is None


AMBIGUOUS = {
    "one_channel": lambda: torch.randn(2, 4, 5, 1).permute(0, 3, 1, 2),
    "one_pixel": lambda: torch.randn(2, 1, 1, 4).permute(0, 3, 1, 2),
    "one_image": lambda: torch.randn(4, 5, 3).permute(2, 0, 1)[None],
    "one_channel_of_three": lambda: torch.randn(2, 4, 5, 3).permute(0, 3, 1, 2)[:, :1],
}
FORMAT_KEEPERS = {
    "batch_norm": lambda x: F.batch_norm(x, None, None, training=True),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "pad": lambda x: F.pad(x, (1, 1, 1, 1), mode="replicate"),
    "bilinear": lambda x: F.interpolate(x, scale_factor=2.0, mode="bilinear"),
    "roll": lambda x: x.roll(1, 0),
    "flip": lambda x: x.flip(3),
    "masked_fill": lambda x: x.masked_fill(x > 0, 1.0),
    "floor_divide": lambda x: torch.div(x, 2, rounding_mode="floor"),
    "zeros_like": torch.zeros_like,
    "isinf_of_complex": lambda x: x.to(torch.complex64).isinf(),
    "normalize_complex": lambda x: F.normalize(x.to(torch.complex64)),
    "isinf_of_integers": lambda x: x.long().isinf(),
    "asked_for": lambda x: torch.ones_like(x, memory_format=torch.contiguous_format),
    "unflatten": lambda x: x.unflatten(3, (1, -1)),
    "stack": lambda x: torch.stack([x], 3),
}


@pytest.mark.parametrize("image", AMBIGUOUS)
@pytest.mark.parametrize("name", FORMAT_KEEPERS)
def test_a_result_suggests_the_format_that_it_does_in_eager(name, image):
    op, x = FORMAT_KEEPERS[name], AMBIGUOUS[image]()
    assert fakes.first_difference(op, (x,), {}, op(x), formats=True) is None


@pytest.mark.parametrize("name", ["stepped", "broadcast"])
@pytest.mark.parametrize("op", [torch.div, torch.special.xlog1py])
def test_integers_are_compacted_by_their_cast(op, name):
    x = torch.randint(1, 9, (5, 1, 10, 5))
    args = derive(x, "channels_last"), derive(x, name)
    assert fakes.first_difference(op, args, {}, op(*args), formats=True) is None


@pytest.mark.parametrize("op", [torch.add, torch.minimum, torch.eq, torch.atan2, torch.ldexp])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_a_broadcast_does_not_lead_the_layout_in_any_precision(op, dtype):
    x = torch.randn(5, 10, 6, dtype=dtype)
    args = derive(x, "broadcast"), derive(x, "permuted")
    assert fakes.first_difference(op, args, {}, op(*args), formats=True) is None


def test_the_layout_of_a_sum_with_a_broadcast_of_bfloat16_reaches_a_view(device):
    def fn(bias, x):
        return (bias.expand_as(x) + x).t().view(-1)

    same(fn, (rand(device, 6).bfloat16(), rand(device, 6, 4).bfloat16().t()))


def test_an_updated_scatter_of_an_input_is_not_taken_for_that_input(device):
    same(lambda x: x.slice_scatter(x, 1).fill_(3), (rand(device, 4, 6)[:, ::2],))


def test_the_out_of_a_sort_keeps_its_strides(device):
    sense = ops().sense

    def fn(x, values, indices):
        torch.sort(x, out=(values, indices))
        return sense(values)

    x = rand(device, 4, 6).t()
    outs = x.new_zeros(6, 4), x.new_zeros(6, 4, dtype=torch.int64)
    same(fn, (x, *outs))


@pytest.mark.parametrize("scatter", ["slice", "select", "diagonal"])
def test_a_scatter_on_a_broadcast_of_a_data_dependent_size_is_dense(scatter, device):
    def fn(x, keep):
        rows = x[keep]
        torch._check(rows.size(0) >= 4)
        both = rows.expand(2, -1, -1)
        if scatter == "slice":
            return both.slice_scatter(both[:1] + 1, 0, 1, 2)
        if scatter == "select":
            return both.select_scatter(rows + 1, 0, 1)
        return both.diagonal_scatter(rows[:, :2] + 1, 0, 0, 2)

    same(fn, (rand(device, 8, 5), torch.arange(8, device=device) > 2))


@pytest.mark.parametrize("image", ["one_channel", "one_image", "one_channel_of_three"])
def test_the_suggested_format_reaches_a_convolution(image):
    def fn(x, weight):
        results = [FORMAT_KEEPERS[name](x) for name in ("batch_norm", "pad", "bilinear", "flip")]
        return [F.conv2d(each, weight) for each in (*results, x.sin().cumsum_(2))]

    x = AMBIGUOUS[image]()
    same(fn, (x, rand("cpu", 4, x.size(1), 2, 2)))


@pytest.mark.parametrize("sizes", ["static", "dynamic"])
def test_the_format_of_one_channel_reaches_a_1d_convolution(sizes):
    def fn(x, weight):
        results = x.view(5, 1, -1), F.logsigmoid(x), x.flip(2), x.sin().cumsum_(2)
        return [F.conv1d(each, weight, padding=1) for each in results]

    x, weight = rand("cpu", 5, 4, 1).permute(0, 2, 1), rand("cpu", 2, 1, 2)
    same(fn, (x, weight), sizes=sizes)


def test_a_size_that_is_1_only_in_the_example_keeps_its_stride():
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
        env, source = mode.shape_env, ConstantSource("n")
        symbol = env.create_symbol(1, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
        n = env.create_symintnode(symbol, hint=1, source=source)
        with mode, enable_python_dispatcher():
            y = torch.empty_strided((n, 4, 6), (24, 1, 4)).view(n, 2, 2, 6)
    assert not n.node.expr.is_number and y.stride(0) == 24


def test_a_dtype_view_survives_the_loss_of_a_view_that_set_the_format():
    def fn(x, weight):
        y = F.conv1d(x.view(5, 1, -1), weight, padding=1) + 1
        return torch.view_as_real(y.view(torch.complex64)).sin()

    same(fn, (rand("cpu", 5, 3, 1).permute(0, 2, 1), rand("cpu", 2, 1, 2)))


def test_a_corrected_format_costs_no_buffer():
    def fn(x, cache):
        cache.cumsum_(2)
        return [FORMAT_KEEPERS[name](x) for name in ("batch_norm", "pad", "bilinear", "roll")]

    call = AMBIGUOUS["one_channel"](), AMBIGUOUS["one_channel"]()
    patched, stock = (code_of(fn, call, patches=each)[0] for each in (DEFAULT, frozenset()))
    assert len(allocations(patched).splitlines()) == len(allocations(stock).splitlines())


def test_the_strides_reach_a_view_and_a_custom_op():
    sense = ops().sense

    def fn(x):
        names = ["channel_shuffle", "nearest_1d", "logsigmoid", "idle_dropout"]
        return BUILTINS["batch_norm"](x).view(-1), [sense(BUILTINS[name](x)) for name in names]

    same(fn, (rand("cpu", 2, 4, 3, 6, last=True),))


def test_an_index_put_keeps_the_order_of_a_data_dependent_layout(device):
    def fn(x, keep):
        y = (x.narrow(0, 0, 8 - keep.sum().item()) * 2)[None]
        return y.index_put((keep.new_zeros(1).long(),), y + 1)

    same(fn, (rand(device, 4, 2, 8).permute(2, 1, 0), *masks(device, 8, 4)))


def test_a_roll_of_channels_last():
    sense = ops().sense

    def fn(x):
        y = x.sin().roll(1, 2)
        return y, sense(y), y.as_strided((3, 3), (6, 1))

    same(fn, *[(rand("cpu", 6, 6, 2, n, last=True),) for n in (5, 7)])


def test_a_decomposition_keeps_the_format_of_one_channel():
    sense = ops().sense

    def fn(x, weight):
        return sense(F.conv_transpose2d(torch.cat([x, x], 3), weight, stride=2))

    same(fn, (rand("cpu", 5, 6, 4, 1).permute(0, 3, 1, 2), rand("cpu", 1, 3, 1, 1)))


def test_a_corrected_op_costs_no_buffer_where_nothing_looks():
    def fn(x, weight):
        return F.logsigmoid(x.t()) @ weight

    call = rand("cpu", 6, 10), rand("cpu", 6, 3)
    assert allocations(*code_of(fn, call)) == allocations(*code_of(fn, call, patches=frozenset()))


def test_an_update_of_a_strided_input_stays_in_place(device):
    def fn(cache, rows, values):
        cache[rows] = values
        return cache.sum()

    call = rand(device, 6, 12)[:, :4], torch.tensor([1, 4], device=device), rand(device, 2, 4)
    assert allocations(*code_of(fn, call)) == allocations(*code_of(fn, call, patches=frozenset()))
    same(fn, call)


@pytest.mark.parametrize("view", [lambda y: y, torch.t], ids=["base", "transposed"])
def test_an_update_never_moves_a_tensor(view, device):
    sense = ops().sense

    def fn(x):
        y = x.t().sin()
        view(y).cumsum_(0).masked_fill_(view(y) > 0, 1.0)
        return y, sense(y)

    same(fn, (rand(device, 4, 6),))


@pytest.mark.parametrize("grad", [False, True])
def test_an_update_of_a_permuted_reshape(grad, device):
    def fn(x, weight):
        y = F.linear(x.permute(2, 4, 3, 1, 0), weight).permute(3, 4, 2, 1, 0)
        z = weight.sin().repeat(6, 2).view(3, 10, 4).permute(1, 2, 0)
        return y.cumsum_(0), z.cumsum_(0)

    same(fn, (rand(device, 2, 4, 3, 1, 4, grad=grad), rand(device, 5, 2, grad=grad)))


@pytest.mark.parametrize("grad", [False, True])
def test_a_write_through_a_view_of_unfold(grad, device):
    def fn(x):
        y = x + 1
        y[1:].unfold(1, 3, 3)[:, 1:].mul_(2)
        return y

    same(fn, (rand(device, 3, 11, grad=grad),))


BASES = {
    "reshaped_copy": lambda x: x.sin().transpose(1, 2).reshape(-1, 6),
    "matmul": lambda x: (x @ x[0].t())[0],
    "detached": lambda x: x.sin()[1].detach(),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", BASES)
def test_a_write_through_a_window_on_what_autograd_takes_for_a_base(name, inference, device):
    def fn(x):
        y = BASES[name](x)
        y.unfold(1, 2, 3).neg_()
        y.unfold(0, 2, 1).as_strided((3, 3), (6, 1))[1][1:].zero_()
        return y

    x = rand(device, 2, 4, 6)
    with torch.inference_mode(inference):
        torch.testing.assert_close(torch.compile(fn, fullgraph=True)(x), fn(x))


def test_an_accumulating_scatter_of_contiguous_values_keeps_its_code():
    demo = tiled_add.demo("cpu")
    call = [x.contiguous() for x in demo.calls[0]]
    assert keeps_its_code("aten.tiled_add", demo.fn, call, **demo.config)
