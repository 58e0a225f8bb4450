"""The watch, in the other ways to compile, and on other tensors."""

import io

import pytest
import torch
from torch import nn
from torch._inductor.compile_fx import compile_fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import strideguard
from strideguard import LayoutError
from strideguard.patches._infra.demo import rand
from tests.harness.miscompiled import gain, tanh_as_sin, wrong_backward
from tests.support import line_of, python


def body(x):
    return (gain(x.sin()) + 1,)


def _standalone(x):
    traced = make_fx(body)(x)
    return torch._inductor.standalone_compile(traced, [x], dynamic_shapes="from_example_inputs")


def _ahead_of_time(x):
    with torch._dynamo.config.patch(enable_aot_compile=True):
        return torch.compile(body, fullgraph=True).aot_compile(((x,), {}))


def _without_values(x):
    traced = torch.fx.symbolic_trace(lambda x: (torch.ops.miscompiled.gain.default(x.sin()) + 1,))
    return torch._inductor.compile(traced, [x])


@pytest.mark.short
@pytest.mark.parametrize("serve", [_standalone, _ahead_of_time, _without_values])
def test_a_served_graph_falls_back(serve, device, no_blame):
    x = rand(device, 4, 6)
    with strideguard.watch() as watch:
        served = serve(x)
        assert_close([served(x)[0] for _ in range(5)], [body(x)[0]] * 5)
    assert len(watch.faults) == 1


def test_a_watched_artifact_can_be_saved_and_is_named_when_loaded(tmp_path):
    x, path = torch.ones(3), str(tmp_path / "artifact")
    with strideguard.watch("raise") as watch:
        traced = make_fx(lambda x: (x.cos() * 3,))(x)
        served = torch._inductor.standalone_compile(
            traced, [x], dynamic_shapes="from_example_inputs"
        )
        served.save(path=path)
        assert_close(torch._inductor.CompiledArtifact.load(path=path)(x), served(x))
    assert ["only loaded" in text for text in watch.not_checked] == [True]


def test_another_backend_is_blamed_with_its_own_passes():
    def spoil(graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.cos.default):
            node.target = torch.ops.aten.sin.default

    def backend(gm, inputs):
        return compile_fx(gm, inputs, config_patches={"post_grad_custom_post_pass": spoil})

    with strideguard.watch() as watch:
        torch.compile(lambda x: x.exp().cos() + 1, backend=backend)(torch.randn(4))
    assert watch.faults[0].op == "aten.cos.default"


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(6, 6)

    def forward(self, x, times, *, shift):
        return {"y": self.linear(x).tanh() * times + shift}


@pytest.mark.long
def test_a_package_is_compared_when_built_and_falls_back_when_loaded(device, no_blame):
    model, x, shift = Head().to(device), rand(device, 4, 6), rand(device, 6)
    want = model(x, 2, shift=shift)
    with strideguard.watch() as watch, tanh_as_sin():
        program = torch.export.export(model, (x, 2), {"shift": shift})
        torch._inductor.aoti_compile_and_package(program, package_path=(package := io.BytesIO()))
        assert len(watch.faults) == 1
        nn.init.zeros_(model.linear.weight)
        assert_close(torch._inductor.aoti_load_package(package)(x, 2, shift=shift), want)
    with strideguard.watch() as watch:
        torch._inductor.aoti_load_package(package)
    assert ["only loaded" in text for text in watch.not_checked] == [True]


class Flattens(nn.Module):
    def forward(self, x):
        return x.contiguous().view(-1) * 2


@pytest.mark.long
def test_a_stock_package_gets_another_layout_than_its_example(device, no_blame):
    x = rand(device, 5, 3).t()
    with strideguard.disabled(), strideguard.watch() as watch:
        program = torch.export.export(Flattens(), (x.contiguous(),))
        torch._inductor.aoti_compile_and_package(program, package_path=(package := io.BytesIO()))
        assert not watch.faults
        assert_close(torch._inductor.aoti_load_package(package)(x), Flattens()(x))
    assert [fault.kind for fault in watch.faults] == ["values"]


@pytest.mark.short
@pytest.mark.parametrize("op", [wrong_backward, torch.sin], ids=["wrong", "sound"])
def test_the_backward_of_compiled_autograd_is_checked(op, device, no_blame):
    def grads(wrap):
        weight = torch.linspace(0, 1, 6, device=device, requires_grad=True)
        step = wrap(lambda: op(weight.cos()).sum().backward())
        step(), step()
        return weight.grad

    with torch._dynamo.config.patch(compiled_autograd=True), strideguard.watch() as watch:
        got = grads(torch.compile)
    assert_close(got, grads(lambda fn: fn))
    assert bool(watch.faults) == (op is wrong_backward)
    assert all("the Python" in text for text in watch.not_checked), watch.not_checked


DRAWS = {
    "randn": lambda x: x + torch.randn_like(x.t()).t() + torch.randn(6, device=x.device),
    "randint": lambda x: x + torch.randint(3, 1000, (4, 6), device=x.device),
    "sampling": lambda x: (x.softmax(-1) / torch.empty_like(x).exponential_()).log(),
    "mixed": lambda x: (
        torch.empty_like(x).bernoulli_(0.3) * nn.functional.dropout(x, 0.5)
        + torch.empty_like(x).uniform_(1, 2) * torch.bernoulli(x.sigmoid())
        + torch.empty_like(x).normal_(1, 2)
    ),
}


@pytest.mark.short
@pytest.mark.parametrize("name", DRAWS)
def test_random_ops_are_compared_without_a_recompile(name, device, no_blame):
    with strideguard.watch("raise") as watch:
        torch.compile(DRAWS[name])(rand(device, 4, 6))
    assert not watch.not_checked


def test_a_fault_among_random_numbers_gives_eagers_result(device):
    def fn(x):
        return gain(x + torch.randn_like(x))

    x = rand(device, 4, 6)
    with strideguard.watch() as watch:
        torch.manual_seed(0)
        got = torch.compile(fn)(x)
    torch.manual_seed(0)
    assert_close(got, fn(x))
    assert watch.faults[0].op == "miscompiled.gain.default"


def _diagonal(device):
    counts, blocks = torch.tensor([[[1, 1]]]), torch.tensor([[[[0, 1], [1, 0]]]])
    return BlockMask.from_kv_blocks(counts.int().to(device), blocks.int().to(device))


def _causal(device):
    return create_block_mask(lambda b, h, row, column: row >= column, None, None, 256, 256, device)


@pytest.mark.long
@pytest.mark.parametrize("mask", [_diagonal, _causal])
def test_block_sparse_attention_is_compared_by_its_block_lists(mask, device):
    q, k, v = rand(device, 3, 2, 2, 256, 16).unbind()
    with torch._inductor.config.patch({"cpp.simdlen": None}), strideguard.watch("raise") as watch:
        torch.compile(flex_attention)(q, k, v, block_mask=mask(device))
    assert "checked 1 call" in repr(watch)


class Int8(torch.Tensor):
    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(
            cls, codes.shape, strides=codes.stride(), dtype=scale.dtype, device=codes.device
        )

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __repr__(self):
        return "Int8"

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, meta, size, stride):
        return Int8(inner["codes"], inner["scale"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op in (torch.ops.aten.detach.default, torch.ops.aten.clone.default):
            return Int8(op(args[0].codes), op(args[0].scale))
        args, kwargs = tree_map_only(Int8, lambda t: t.codes * t.scale, (args, kwargs or {}))
        return op(*args, **kwargs)


def layer(x, weight):
    return (x @ weight).tanh() * 2


def _quantized(device):
    codes = torch.randint(-9, 9, (6, 6), dtype=torch.int8, device=device)
    return rand(device, 4, 6, grad=True), Int8(codes, torch.tensor(0.3, device=device))


@pytest.mark.short
def test_a_wrapper_is_watched_and_blamed_by_its_parts(device, tmp_path):
    x, weight = _quantized(device)
    with strideguard.watch() as watch, tanh_as_sin():
        assert_close(torch.compile(layer)(x, weight), layer(x, weight))
    (fault,) = watch.faults
    assert (fault.op, fault.source) == ("aten.tanh.default", line_of(layer, "tanh"))
    assert "Int8" not in fault.repro


def test_check_takes_a_wrapper(device):
    args = _quantized(device)
    report = strideguard.check(layer, args)
    assert report.ok and not report.not_checked
    with tanh_as_sin(), pytest.raises(LayoutError, match=r"aten\.tanh"):
        strideguard.check(layer, args, layouts="given")


def test_a_repro_holds_only_the_guilty_op_and_imports_only_torch(tmp_path):
    model = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 6))
    with strideguard.watch() as watch, tanh_as_sin():
        torch.compile(model)(torch.randn(4, 6) * 4)
    script = watch.faults[0].repro
    imports = {line.split()[1].split(".")[0] for line in script.splitlines() if "import " in line}
    forward = script.partition("def forward(")[2].partition("\n\n")[0]
    assert imports == {"torch"} and forward.count(" = ") == 1 and "tanh" in forward, script
    (tmp_path / "repro.py").write_text(script)
    spoiled = """
        from tests.harness import miscompiled
        with miscompiled.tanh_as_sin():
            exec(open("repro.py").read())
    """
    assert "is off by" in python(spoiled, cwd=tmp_path, check=False).stderr
