"""Isolation where a process cannot fork, as on every machine with a GPU."""

import os

import pytest
import torch
from torch import Tensor

from strideguard import check_op
from strideguard.checks import op_sweep
from strideguard.process import isolate
from strideguard.replay import op_plan
from tests.harness import planted
from tests.support import matmul_precision

SCALE = None  # as a program sets it, after the import
LOG = None
HIDDEN = type("State", (), {})()  # no worker is sent this


@pytest.fixture(autouse=True)
def _no_fork(monkeypatch):
    monkeypatch.setattr(isolate, "can_fork", lambda: False)
    monkeypatch.setattr(op_sweep, "can_fork", lambda: False)


def op(kernel):
    defined = torch.library.custom_op(f"worker::{kernel.__name__}", kernel, mutates_args=())
    defined.register_fake(lambda x: x.new_empty(x.shape))
    return defined


@op
def scaled(x: Tensor) -> Tensor:
    return planted.as_if_contiguous(x) * SCALE


@op
def tells(x: Tensor) -> Tensor:
    flags = torch.is_autocast_enabled(x.device.type), torch.backends.cuda.matmul.fp32_precision
    with open(LOG, "a") as log:
        print(os.getpid(), *flags, x.device, file=log)
    return planted.dense(x)


@op
def hides(x: Tensor) -> Tensor:
    return planted.as_if_contiguous(x) * HIDDEN.scale


@op
def misaligned(x: Tensor) -> Tensor:
    if x.storage_offset() % 4:
        raise RuntimeError(os.environ["ERROR_TEXT"])
    return planted.dense(x)


def checked(op, device, layouts=("permuted", "offset"), isolate=True):
    x = torch.randn(4, 6, device=device)
    return check_op(op, (x,), raise_exception=False, isolate=isolate, layouts=list(layouts))


def test_the_worker_has_the_programs_globals(monkeypatch, device):
    monkeypatch.setitem(globals(), "SCALE", torch.tensor(2.0, device=device))
    report = checked(scaled, device)
    assert [fault.kind for fault in report.faults] == ["values"] and not report.not_checked


def test_one_worker_serves_each_check_with_its_settings(monkeypatch, tmp_path, device):
    monkeypatch.setitem(globals(), "LOG", str(log := tmp_path / "log"))
    with torch.autocast(device), matmul_precision("tf32"):
        assert checked(tells, device).ok
    (first,) = set(log.read_text().splitlines())
    log.unlink()
    assert checked(tells, device).ok
    (second,) = set(log.read_text().splitlines())
    worker, there = first.split()[0], torch.empty(0, device=device).device
    assert int(worker) != os.getpid() and first == f"{worker} True tf32 {there}"
    assert second == f"{worker} False {torch.backends.cuda.matmul.fp32_precision} {there}"


def test_an_op_that_fails_only_in_the_worker_is_checked_here(monkeypatch, device):
    monkeypatch.setattr(HIDDEN, "scale", 2.0, raising=False)
    report = checked(hides, device)
    assert [fault.kind for fault in report.faults] == ["values"]
    assert "it fails in a new interpreter" in report.not_checked[0]
    assert ("x offset" in report.checked) == (device == "cpu")


@op
def refuses_offsets(x: Tensor) -> Tensor:
    if x.storage_offset():
        with open(LOG, "a") as log:
            print(os.getpid(), file=log)
        raise ValueError("aligned tensors only")
    return planted.dense(x)


def test_a_refused_offset_is_not_tried_in_a_process_that_has_a_gpu(monkeypatch, tmp_path, device):
    monkeypatch.setitem(globals(), "LOG", str(log := tmp_path / "log"))
    if device == "cpu":
        monkeypatch.setattr(op_plan.Plan, "is_on_gpu", True)
    (note,) = checked(refuses_offsets, device).not_checked
    (worker,) = set(log.read_text().split())
    assert "aligned tensors only" in note and int(worker) != os.getpid()


def test_a_segfault_is_a_fault(device):
    report = checked(planted.segfaults, device)
    assert [fault.kind for fault in report.faults] == ["crash"] and not report.not_checked


@pytest.mark.parametrize(
    ("text", "apart"),
    [
        ("Triton Error [CUDA]: misaligned address", True),
        ("Triton Error [CUDA]: misaligned address", False),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_an_error_of_the_device_is_a_crash_and_no_refusal(monkeypatch, text, apart):
    monkeypatch.setenv("ERROR_TEXT", text)
    (fault,) = checked(misaligned, "cpu", isolate=apart).faults
    assert fault.kind == "crash" and text in fault.message and fault.seen_with == ["x offset"]


@pytest.mark.parametrize(
    "text", ["CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"]
)
def test_a_lack_of_device_memory_is_no_fault(monkeypatch, text):
    monkeypatch.setenv("ERROR_TEXT", text)
    report = checked(misaligned, "cpu", isolate=False)
    assert not report.faults and text in report.not_checked[0]
