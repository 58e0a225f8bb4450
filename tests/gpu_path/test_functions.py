"""Kernels behind an autograd.Function: interpreted on a CPU, and really launched on a GPU."""

import pytest
import torch

from strideguard import check_op
from strideguard.watching import monitor
from strideguard.watching.session import Session
from tests.support import line_of

pytestmark = [pytest.mark.triton, pytest.mark.short]


@pytest.fixture
def kernels():
    from tests.gpu_path import kernels

    return kernels


@pytest.fixture
def session(device):
    session = Session(interpret=device == "cpu", sweeps=True, tells=False)
    end = monitor.start(session)
    yield session
    end()


def _train(function, device, dtype=torch.float32, rows=4):
    x = torch.randn(rows, 6, device=device, dtype=dtype, requires_grad=True)
    result = function.apply(x)
    result.backward(torch.ones_like(result))
    return x


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "kind", "argument"),
    [
        ("BlindForward", "values", "x"),
        ("BlindBackward", "gradient", "the incoming gradient"),
        ("BlindLoss", "gradient", "x"),
    ],
)
def test_a_blind_kernel_is_found_from_a_contiguous_call(
    name, kind, argument, dtype, kernels, session, device
):
    _train(getattr(kernels, name), device, dtype)
    (fault,) = session.take().faults
    line = line_of(kernels.double_kernel.fn, "tl.load" if device == "cpu" else "@triton.jit")
    assert (fault.op, fault.kind, fault.argument, fault.source) == (name, kind, argument, line)


def test_a_sound_one_is_checked_again_only_for_what_is_new(kernels, session, device):
    for rows in range(2, 8):
        assert _train(kernels.Sound, device, rows=rows).grad.eq(2).all()
    _train(kernels.Sound, device, torch.float16)
    findings = session.take()
    assert (findings.faults, findings.counts["function_calls"]) == ([], 3)
    assert "Sound, in further calls with no new dtype, option or layout" in findings.not_checked


def test_a_function_that_launches_nothing_itself_runs_once(kernels, session, device):
    calls = []

    class Outer(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: calls.append(1) or kernels.Sound.apply(x))
        backward = staticmethod(lambda ctx, grad: grad * 2)

    _train(Outer, device)
    assert calls == [1] and session.take().functions == {"Sound"}


def test_a_function_under_compile_still_makes_one_graph(kernels, session, device):
    x = torch.randn(4, 6, device=device, requires_grad=True)
    torch.compile(lambda x: kernels.Sound.apply(x).sin(), fullgraph=True)(x).sum().backward()
    torch.testing.assert_close(x.grad, 2 * (2 * x).cos())
    assert not session.take().faults


@pytest.mark.parametrize("compiled", [False, True])
def test_the_programs_own_launch_is_checked_whoever_makes_it(compiled, kernels):
    def overrun(x):
        out = torch.empty_like(x)
        kernels.double_kernel[(1,)](x, out, 9, BLOCK=16)
        return out

    session = Session(interpret=True, sweeps=True, tells=False)
    end = monitor.start(session)
    try:
        assert (torch.compile(overrun) if compiled else overrun)(torch.ones(8)).eq(2).all()
    finally:
        end()
    lines = [line_of(kernels.double_kernel.fn, text) for text in ("tl.load", "tl.store")]
    assert [(f.op, f.kind, f.source) for f in session.take().faults] == [
        ("double_kernel", "crash", line) for line in lines
    ]


def test_a_real_launch_is_seen_by_its_arguments(kernels, monkeypatch):
    """With a stand-in for the GPU, which computes what the kernel would."""
    import triton

    def launch(self, x, out, count, **_):
        out.view(-1).copy_(x.detach().as_strided((count,), (1,)) * 2)

    monkeypatch.setattr(triton.JITFunction, "run", launch)
    x = torch.randn(4, 6, requires_grad=True)
    (fault,) = check_op(kernels.BlindBackward.apply, (x,), raise_exception=False).faults
    assert fault.source == line_of(kernels.double_kernel.fn, "@triton.jit")
    session = Session(sweeps=True, tells=False)
    end = monitor.start(session)
    try:
        _train(kernels.BlindForward, "cpu")
    finally:
        end()
    findings = session.take()
    assert [fault.op for fault in findings.faults] == ["BlindForward"] and not findings.kernels
    assert any("loads and stores" in text for text in findings.not_checked)
