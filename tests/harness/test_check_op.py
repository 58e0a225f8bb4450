import json

import pytest
import torch

from strideguard import LayoutError, check_op
from tests.harness import planted
from tests.support import assert_expected_inline, line_of, python

pytestmark = pytest.mark.short


def sample(device="cpu", grad=False):
    return torch.randn(3, 1, 4, 5, device=device, requires_grad=grad)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_a_sound_op_passes_every_layout_and_its_sample_is_untouched(dtype, device):
    x, y = (sample(device).to(dtype).requires_grad_(not dtype.is_complex) for _ in range(2))
    before, state = x.detach().clone(), torch.get_rng_state()
    report = check_op(planted.sound, (x,), {"y": y})
    layouts = {"permuted", "channels_last", "stepped", "padded", "offset", "broadcast", "odd_ones"}
    names = ["x", "y"] + ["the incoming gradient"] * x.requires_grad
    assert {f"{name} {layout}" for name in names for layout in layouts} <= set(report.checked)
    assert torch.equal(x, before) and x.grad is None and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("name", "kind", "argument", "layout", "owner"),
    [
        ("fake_follows_input", "fake", "result", "x permuted", "your fake"),
        ("fake_is_contiguous", "fake", "result", "x permuted", "your fake"),
        ("fake_misses_transpose", "fake", "result", "every argument contiguous", "your fake"),
        ("ignores_offset", "values", "x", "x offset", "your kernel"),
        ("ignores_row_padding", "values", "x", "x padded", "your kernel"),
        ("ignores_broadcast", "values", "x", "x broadcast", "your kernel"),
        ("trusts_unit_stride", "values", "x", "x odd_ones", "your kernel"),
        (
            "gradient_ignores_strides",
            "gradient",
            "the incoming gradient",
            "the incoming gradient permuted",
            "your kernel",
        ),
        ("writes_its_input", "mutation", "x", "x permuted", "your kernel"),
        ("returns_its_input", "aliasing", "x", "x offset", "your kernel"),
        ("loses_the_write", "mutation", "x", "x permuted", "your kernel"),
    ],
)
def test_a_planted_fault_is_named(name, kind, argument, layout, owner, device):
    x = sample(device, grad=kind == "gradient")
    (fault,) = check_op(getattr(planted, name), (x,), raise_exception=False).faults
    assert (fault.kind, fault.argument, fault.owner) == (kind, argument, owner)
    assert layout in fault.seen_with
    assert fault.op == f"planted.{name}.default" and fault.source.startswith(planted.__file__)


def test_the_fakes_of_the_ops_in_backward_are_checked_too(device):
    op = planted.backward_fake_follows_input
    (fault,) = check_op(op, (sample(device, grad=True),), raise_exception=False).faults
    assert (fault.kind, fault.op) == ("fake", "planted.fake_follows_input.default")
    assert "the incoming gradient permuted" in fault.seen_with


def test_an_alias_that_the_schema_lacks():
    library = torch.library.Library("test_check_op", "DEF")
    library.define("alias(Tensor x) -> Tensor")
    library.impl("alias", lambda x: x.contiguous().view(x.shape), "CPU")
    report = check_op(torch.ops.test_check_op.alias, (sample(),), raise_exception=False)
    assert [fault.kind for fault in report.faults] == ["aliasing"]
    assert report.not_checked == ["the fake, because the op has none"]


def test_the_error_says_it_all_and_its_repro_fails_the_same_way(tmp_path):
    with pytest.raises(LayoutError) as caught:
        check_op(
            planted.ignores_strides,
            (torch.ones(2, 3), torch.arange(6.0).view(2, 3)),
            layouts=["permuted"],
        )
    where = line_of(planted.ignores_strides._init_fn, "@op")
    assert_expected_inline(
        str(caught.value).replace(where, "HERE"),
        """\
planted.ignores_strides.default: 1 fault in 4 checks

values: against the contiguous run, result differs in 4 of 6 elements, by up to 2
  distance:  0.331 on average; the rule wider allows 0.0001
  op:        planted.ignores_strides.default
  argument:  y
  at:        HERE
  eager:     size (2, 3), strides (1, 2): column-major
  seen with: y permuted
  fault of:  your kernel
  fix:       read it by its strides, or call .contiguous() on it first, or raise an error for it""",
    )
    data = json.loads(caught.value.report.to_json())
    assert (data["format"], data["ok"], data["faults"][0]["eager"]["stride"]) == (1, False, [1, 2])
    caught.value.report.write_repro(tmp_path / "repro.py")
    assert "is off by" in python(tmp_path / "repro.py", check=False, PYTHONPATH="").stderr


def test_a_refusal_and_randomness_are_noted_and_a_tag_is_respected(device):
    assert (
        "x permuted: the op refuses this layout: ValueError: x must be contiguous"
        in check_op(planted.refuses, (sample(device),)).not_checked
    )
    assert check_op(planted.tagged_contiguous, (sample(device),)).checked == [
        "every argument contiguous",
        "x offset",
    ]
    assert check_op(planted.noisy, (sample(device),)).not_checked == ["result, which is random"]


def test_a_segfault_and_a_hang_are_faults_and_the_rest_still_runs():
    for op, kind, message in [
        (planted.segfaults, "crash", "the op kills the process: SIGSEGV"),
        (planted.hangs, "hang", "the op hangs: no result after 5 s"),
    ]:
        report = check_op(op, (sample(),), raise_exception=False, isolate=True, timeout=5)
        assert [(f.kind, f.message, f.seen_with) for f in report.faults] == [
            (kind, message, ["x offset"])
        ]
        assert "x odd_ones" in report.checked


def test_compiling_is_an_option(device):
    report = check_op(
        planted.sound, (sample(device), sample(device)), layouts=["permuted"], compile=True
    )
    assert "compiled: permuted layout, patches on" in report.checked


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: (3,), "there is no tensor among the arguments"),
        (lambda: (torch.eye(2).to_sparse(),), r"args\[0\] is a sparse_coo tensor"),
        (
            lambda: (torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged),),
            "is a nested tensor",
        ),
        (
            lambda: (torch.ones(2), torch.ones(3)),
            "the op fails in eager: RuntimeError: The size of tensor a",
        ),
        (
            lambda: (torch.ones(1).expand(10**6, 10**6),) * 2,
            "MemoryError: a copy of size .* needs 3725.3 GiB",
        ),
    ],
    ids=["no_tensor", "sparse", "nested", "fails", "too_big"],
)
def test_bad_input_is_never_a_pass(make, reason):
    with pytest.raises(LayoutError, match=f"(?s)nothing was checked.*not checked: .*{reason}"):
        check_op(planted.sound, make())


def test_an_unknown_layout_lists_the_valid_ones():
    with pytest.raises(ValueError, match="some of given, contiguous, permuted"):
        check_op(planted.sound, (sample(), sample()), layouts=["transposed"])
