import pytest
import torch
import torch.nn.functional as F

from strideguard import check
from strideguard.patches._infra.demo import masks, ops, rand
from tests.harness import planted
from tests.support import assert_expected_inline, line_of, python


def fault_of(fn, *calls, patches=False):
    report = check(
        fn, calls[0], more_args=calls[1:], layouts="given", patches=patches, raise_exception=False
    )
    (fault,) = report.faults
    return fault


def test_silent_wrong_values_and_a_repro_that_the_patches_cure(tmp_path):
    def fn(x):
        fine = x.cos().as_strided((2, 2), (6, 1))
        wrong = (x + 1)[:, 2:].as_strided((2, 2), (6, 1))
        return (fine * wrong).sum()

    fault = fault_of(fn, (torch.arange(48.0).view(4, 12)[:, 3:9],))
    assert (fault.kind, fault.op, fault.source) == (
        "values",
        "aten.as_strided.default",
        line_of(fn, "wrong ="),
    )
    assert (fault.argument, fault.owner, fault.cured_by) == ("self", "torch", "view.as_strided")
    assert (fault.eager.stride, fault.traced.stride, fault.compiled.stride) == (
        (6, 1),
        (6, 1),
        (4, 1),
    )
    assert (
        "tensor((4, 6), (12, 1), 3, torch.float32" in fault.repro
        and "strideguard" not in fault.repro
    )
    (tmp_path / "repro.py").write_text(fault.repro)
    assert "is off by" in python(tmp_path / "repro.py", check=False).stderr
    python(tmp_path / "repro.py", STRIDEGUARD="1")


def test_a_crash_is_laid_at_the_convolution():
    def fn(x, weight, keep):
        rows = x[keep]
        features = F.conv2d(rows, weight)
        return features.relu().mean((2, 3))

    fault = fault_of(fn, (rand("cpu", 6, 4, 7, 7), rand("cpu", 5, 4, 3, 3), *masks("cpu", 6, 3)))
    assert_expected_inline(
        str(fault).replace(line_of(fn, "conv2d"), "HERE").partition("\n")[2],
        """\
  op:        aten.convolution.default
  argument:  result
  at:        HERE
  eager:     size (3, 5, 5, 5), strides (125, 25, 5, 1): contiguous
  traced:    size (3, 5, 5, 5), strides (125, 25, 5, 1): contiguous
  compiled:  size (3, 5, 5, 5), strides (125, 1, 25, 5): channels-last
  seen with: given layout, patches off
  fault of:  torch
  patch:     conv.lowering cures it
  fix:       import strideguard, or set STRIDEGUARD=1""",
    )


@pytest.mark.long
def test_the_right_call_of_an_op_at_the_shape_where_it_shows():
    sense_ = ops().sense_

    def fn(x):
        y = x + 1
        sense_(y)
        sense_(y[2:, 1:])
        return y * 2

    fault = fault_of(fn, (rand("cpu", 6, 10),), (rand("cpu", 7, 13),))
    assert (fault.op, fault.source) == ("strideguard_demo.sense_.default", line_of(fn, "y[2:"))
    assert (fault.eager.offset, fault.cured_by) == (27, "ops.mutation")


def test_a_kernel_that_is_wrongly_tagged_flexible_is_the_users(device):
    def fn(x):
        return planted.wrongly_flexible((x.t() + 1).contiguous())

    fault = fault_of(fn, (rand(device, 4, 6),), patches=True)
    assert (fault.op, fault.argument, fault.owner, fault.cured_by) == (
        "planted.wrongly_flexible.default",
        "x",
        "your kernel",
        None,
    )
    assert (fault.eager.in_words(), fault.compiled.in_words()) == ("contiguous", "column-major")


def test_a_trace_that_fails_is_laid_at_the_op_whose_strides_were_wrong():
    def fn(x):
        y = F.logsigmoid(x.t())
        return y.view(-1)

    fault = fault_of(fn, (rand("cpu", 4, 6),))
    assert (fault.kind, fault.op, fault.source) == (
        "crash",
        "aten.log_sigmoid_forward.default",
        line_of(fn, "logsigmoid"),
    )
    assert fault.cured_by == "aten.rules"


@pytest.mark.short
def test_an_op_within_nested_autocast_is_blamed_and_its_repro_has_the_regions(tmp_path):
    from tests.harness.miscompiled import gain

    def fn(x):
        with torch.autocast("cpu", torch.bfloat16):
            with torch.autocast("cpu", enabled=False):
                x = x @ x
            return gain(x @ x) + 1

    fault = fault_of(fn, (torch.randn(4, 4),), patches=True)
    assert fault.op == "miscompiled.gain.default" and fault.repro.count("with torch.autocast(") == 2
    (tmp_path / "repro.py").write_text(fault.repro)
    assert "is off by" in python("repro.py", cwd=tmp_path, check=False).stderr
