"""Triton kernels, Inductor's and users', in the interpreter; users' also on the device."""

import pytest
import torch
import torch.nn.functional as F

from strideguard import check, check_op, cli
from strideguard.activation.selection import DEFAULT
from strideguard.checks.demos import generated_code, symptom
from strideguard.patches import PATCHES
from strideguard.patches._infra.demo import WIDE, rand
from tests.support import line_of, python, same

pytestmark = pytest.mark.triton


@pytest.fixture
def kernels():
    from tests.gpu_path import kernels

    return kernels


# The interpreter runs neither a C++ wrapper nor a template.
IN_CPP = {
    "view.exported_inputs",
    "alias.exported_data",
    "alias.tied_state",
    "alias.loop_results",
    "ops.assumed",
}
SLOW = {"conv.matmul", "conv.norms", "view.indices"}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in PATCHES if n not in IN_CPP],
)
def test_the_demos_pass_interpreted(name):
    assert symptom(name, "cpu", DEFAULT | {name}, interpret=True) is None


@pytest.mark.short
def test_inductors_kernels_run_with_gpu_padding_and_all_is_undone():
    import triton

    def fn(x, weight):
        return F.gelu(x).tanh() @ weight, x.softmax(-1).sum(0)

    before = dict(vars(triton.JITFunction)), torch._inductor.config.cpu_backend
    with generated_code() as sources:
        report = check(
            fn, (rand("cpu", 3, WIDE), rand("cpu", WIDE, 2)), layouts="given", interpret=True
        )
    assert "@triton.jit" in sources[0] and "(3, 1026), (1056, 1)" in sources[0]
    assert "interpreted" in str(report) and report.interpreted
    assert (dict(vars(triton.JITFunction)), torch._inductor.config.cpu_backend) == before


def test_a_gpu_only_fault_of_stock_torch_shows():
    args = rand("cpu", 4, 8), rand("cpu", 8, WIDE)
    options = {"layouts": "given", "patches": False, "raise_exception": False}
    report = check(lambda a, b: (a @ b).sin().chunk(2), args, interpret=True, **options)
    assert [(fault.kind, fault.cured_by) for fault in report.faults] == [
        ("strides", "view.outputs")
    ]


@pytest.mark.parametrize("way", ["jit", "autotuned", "triton_op"])
def test_a_users_kernel_gets_eagers_strides(way, kernels, device):
    def fn(x, weight):
        y = (x.t() + 1).contiguous()
        launch = getattr(kernels, f"double_{way}")
        return launch(y), launch(y[1:]), y @ weight

    same(fn, (rand(device, WIDE, 3), rand(device, WIDE, 2)), interpret=device == "cpu")


def test_a_planted_stride_bug_is_named_by_its_line(kernels):
    line = line_of(kernels.scale_rows_kernel.fn, "tl.load(x")
    (fault,) = check(
        kernels.scale_rows, (rand("cpu", 4, 6),), interpret=True, raise_exception=False
    ).faults
    assert (fault.op, fault.argument, fault.source, fault.owner) == (
        "scale_rows_kernel",
        "x",
        line,
        "your kernel",
    )
    faults = check_op(
        kernels.scale_rows_op, (rand("cpu", 4, 6),), interpret=True, raise_exception=False
    ).faults
    assert {fault.source for fault in faults} == {line}
    assert "x padded" not in faults[0].seen_with and "x stepped" in faults[0].seen_with


def test_a_read_beyond_the_memory_is_stopped(kernels):
    report = check_op(
        kernels.double_jit,
        (rand("cpu", 1, 6).expand(50, 6),),
        layouts="given",
        interpret=True,
        raise_exception=False,
    )
    assert [(f.kind, f.source) for f in report.faults] == [
        ("crash", line_of(kernels.double_kernel.fn, "tl.load"))
    ]


def test_what_the_interpreter_cannot_run_is_not_checked():
    from tests.gpu_path.idioms import assembly

    def fn(x):
        assembly[(1,)](x, x, 0)
        return x + 1

    report = check(fn, (rand("cpu", 16),), interpret=True, raise_exception=False)
    assert not report.ok and not report.faults and "inline_asm" in str(report)


def test_the_plugin_interprets(kernels, tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import torch\nfrom tests.gpu_path import kernels\n"
        "def test_op():\n    kernels.scale_rows_op(torch.randn(4, 6))\n"
        "def test_compiled():\n"
        "    torch.compile(lambda x: kernels.double_jit(x.sin()))(torch.randn(4, 6))\n"
    )
    output = python("-m", "pytest", "--strideguard-interpret", cwd=tmp_path, check=False).stdout
    assert "1 failed, 1 passed" in output, output
    assert "1 call of compiled graphs; Triton kernels were interpreted" in output
    assert line_of(kernels.scale_rows_kernel.fn, "tl.load(x") in output


def test_doctor_interprets(capsys):
    assert cli.main(["doctor", "--interpret", "-k", "view.as_strided"]) == 0
    output = capsys.readouterr().out
    assert "Triton kernels interpreted" in output and "1 mended" in output
