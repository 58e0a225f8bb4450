import collections
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.eval_frame import _debug_get_cache_entry_list

import strideguard
from strideguard import LayoutError, check
from strideguard.compare.compare import compare
from strideguard.patches._infra.demo import WIDE, rand
from strideguard.replay.function import FunctionRunner, Program
from strideguard.tensors.copies import copied
from strideguard.tensors.derived import LAYOUTS, derive
from strideguard.tensors.layout import Layout
from tests.harness import planted


def test_each_layout_keeps_the_values_and_a_copy_keeps_the_layout(device):
    x = rand(device, 2, 3, 1, 4)
    words = {}
    for name in LAYOUTS:
        y = derive(x, name)
        kept = {"broadcast": x[:1], "expanded": x[0, 0, 0, 0]}.get(name, x)
        assert torch.equal(y, kept.expand_as(x))
        first, second = copied((y, y[1:]))
        assert (Layout.of(first), Layout.of(second)) == (Layout.of(y), Layout.of(y[1:]))
        assert (
            first.untyped_storage().data_ptr()
            == second.untyped_storage().data_ptr()
            != y.untyped_storage().data_ptr()
        )
        words[name] = Layout.of(y).in_words()
    assert derive(torch.ones(2, 3, 5, 4), "heads").stride() == (60, 4, 12, 1)
    assert words == {
        "heads": "contiguous",  # it does not apply to a time of 1
        "contiguous": "contiguous",
        "permuted": "column-major",
        "channels_last": "channels-last",
        "stepped": "row-major, with gaps",
        "padded": "row-major, with gaps",
        "offset": "contiguous",
        "broadcast": "row-major, broadcast",
        "odd_ones": "contiguous",
        "half": "row-major, with gaps",
        "qkv": "row-major, with gaps",
        "paged": "row-major, with gaps",
        "expanded": "row-major, broadcast",
    }


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.seen = []

    def forward(self, x):
        self.seen.append(1)
        return self.norm(self.linear(x.mul_(2)))


class _OtherGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, y: y.clone())
    backward = staticmethod(lambda ctx, grad: grad * 1.01)


@pytest.mark.parametrize(
    ("kind", "name", "spoil"),
    [
        ("values", "output[0]", lambda m, x, y: (y + 0.01, y[1:])),
        (
            "gradient",
            "the gradient of linear.weight",
            lambda m, x, y: ((z := _OtherGradient.apply(y)), z[1:]),
        ),
        ("mutation", "args[0]", lambda m, x, y: (x.data.add_(0.01), y, y[1:])[1:]),
        (
            "mutation",
            "norm.running_var",
            lambda m, x, y: (m.norm.running_var.data.add_(0.01), y, y[1:])[1:],
        ),
        ("strides", "output[0]", lambda m, x, y: ((z := y.t().contiguous().t()), z[1:])),
        ("aliasing", "output[1]", lambda m, x, y: (y, y[1:].clone())),
    ],
)
def test_each_kind_of_difference_is_seen(kind, name, spoil):
    model = Counting()
    program = Program(lambda x: ((y := model(x)), y[1:]), ((torch.randn(5, 4),), {}))
    got = program.run(lambda x: spoil(model, x, model(x)))
    runner, want = FunctionRunner(program), program.eager()
    assert (kind, name) in [(f.kind, f.argument) for f in compare(runner, want, got).faults]
    assert not compare(runner, want, program.eager()).faults


def test_inputs_module_random_numbers_and_compiled_code_are_left_as_they_were(device):
    model, x = Counting().to(device), rand(device, 5, 4)
    compiles = []
    mine = torch.compile(lambda x: x.sin(), backend=lambda gm, _: compiles.append(1) or gm)
    mine(x)
    before = x.clone(), {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    patches = strideguard.status()
    report = check(model, (x,), patches=(True, False), layouts="given")
    assert report.checked == ["given layout, patches on", "given layout, patches off"]
    torch.testing.assert_close(
        (x, dict(model.state_dict()), torch.get_rng_state()), before, rtol=0, atol=0
    )
    assert model.seen == [] and model.linear.weight.grad is None and strideguard.status() == patches
    mine(x)
    assert compiles == [1] and not _debug_get_cache_entry_list(Counting.forward.__code__)


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    rest: dict


def test_pytrees_dataclasses_and_graph_breaks(device):
    def fn(pair, *, scale):
        first = pair.first * scale
        torch._dynamo.graph_break()
        return Pair(first.sin(), collections.OrderedDict(b=[pair.rest["a"].t()]))

    call = (Pair(rand(device, 3, 4), {"a": rand(device, 4, 3)}),), {"scale": 2}
    assert [name for kind, name in Program(fn, call).eager().values if kind == "values"] == [
        "output.first",
        "output.rest['b'][0]",
    ]
    assert check(fn, *call).not_checked == ["the code between graph breaks, which runs eagerly"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_false_alarm_from_rounding_dropout_nan_or_batch_norm(dtype, device):
    layers = [nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Dropout(0.5), nn.Conv2d(8, 4, 1)]
    model = nn.Sequential(*layers).to(device, dtype)
    report = check(
        lambda x: (model(x), x.detach().log()),
        (rand(device, 4, 4, 6, 6).to(dtype),),
        layouts="given",
    )
    assert not any("random" in text for text in report.not_checked)


def test_the_options_multiply(device):
    report = check(
        lambda x: x.sum(1),
        (rand(device, 4, 6),),
        layouts=["given", "offset"],
        sizes=("dynamic", "unbacked"),
    )
    assert len(set(report.checked)) == 4


def test_gpu_padding_shows_a_fault_on_a_cpu():
    args = rand("cpu", 4, 8), rand("cpu", 8, WIDE)
    report = check(
        lambda a, b: (a @ b).chunk(2),
        args,
        layouts="given",
        padding=(False, True),
        patches=False,
        raise_exception=False,
    )
    (fault,) = report.faults
    assert (fault.kind, fault.seen_with) == ("strides", ["given layout, GPU padding, patches off"])
    assert (fault.eager.stride, fault.compiled.stride) == ((1026, 1), (1056, 1))


def test_a_wrong_fake_is_a_fault_though_the_patch_repairs_it(device):
    with pytest.raises(LayoutError) as caught:
        check(lambda x: planted.fake_follows_input(x) + 1, (rand(device, 4, 6),))
    (fault,) = caught.value.report.faults
    assert (fault.kind, fault.owner, fault.seen_with) == (
        "fake",
        "your fake",
        ["permuted layout, patches on"],
    )


@pytest.mark.parametrize(
    ("fn", "args", "reason"),
    [
        (
            torch.compiler.disable(lambda x: x + 1),
            (torch.ones(2),),
            "torch.compile made no graph of it",
        ),
        (lambda x: x, (torch.ones(2),), "torch.compile made no graph of it"),
        (lambda x: x + 1, (1,), "there is no tensor among the arguments"),
        (lambda x: x + 1, (torch.eye(2).to_sparse(),), "is a sparse_coo tensor"),
        (lambda x: x.view(7), (torch.ones(2),), "it fails in eager: RuntimeError: shape"),
    ],
    ids=["disabled", "no_ops", "no_tensor", "sparse", "fails"],
)
def test_what_was_not_compiled_or_compared_never_passes(fn, args, reason):
    with pytest.raises(LayoutError, match=f"(?s)nothing was checked.*{reason}"):
        check(fn, args)


def test_a_layout_too_big_for_memory_is_noted():
    x = torch.ones(1, 2).expand(10**12, 2)
    report = check(lambda x: x[0] + 1, (x,), layouts="permuted", raise_exception=False)
    assert not report.ok and "the permuted layout, which does not fit in memory" in str(report)


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="sizes='symbolic': give one of"):
        check(F.relu, (torch.ones(2),), sizes="symbolic")
    with pytest.raises(TypeError, match="args must be a tuple of arguments, not dict"):
        check(F.relu, {"input": torch.ones(2)})
