"""Each text of torch's that we read, against an error that torch raises."""

import pickle

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from strideguard.process import torch_errors
from strideguard.report.reasons import Note, Reason
from tests.harness import miscompiled

pytestmark = pytest.mark.short


def raised_by(fn, *args):
    with pytest.raises(Exception) as caught:
        fn(*args)
    return caught.value


def a_fake_call_without_a_fake():
    op = torch.library.custom_op(
        "errors::no_fake", torch.sin, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    with torch._subclasses.FakeTensorMode():
        op(torch.ones(2))


def a_recompute():
    stops = []

    def fn(x):
        try:
            return x.sin()
        except Exception as error:
            stops.append(error)
            raise

    checkpoint(fn, torch.ones(2, requires_grad=True), use_reentrant=False).sum().backward()
    raise stops[0]


PROVOKED = {
    torch_errors.is_out_of_memory: lambda: torch.empty(2**60, dtype=torch.uint8),
    torch_errors.has_no_fake: a_fake_call_without_a_fake,
    torch_errors.is_undeclared_alias: lambda: miscompiled.op("same", lambda x: x)(torch.ones(2)),
    torch_errors.ends_a_recompute: a_recompute,
    torch_errors.names_a_device: lambda: torch.ones(2) + torch.ones(2, device="meta"),
}


@pytest.mark.parametrize("matches", PROVOKED, ids=lambda matches: matches.__name__)
def test_it_matches_its_error_and_no_other(matches):
    assert matches(raised_by(PROVOKED[matches]))
    assert not matches(raised_by(torch.add, torch.ones(2), torch.ones(3)))


def test_a_stride_assertion_gives_the_real_strides_without_its_advice():
    check = torch._C._dynamo.guards.assert_size_stride
    error = raised_by(check, torch.ones(2, 3).t(), (3, 2), (2, 1))
    assert torch_errors.real_strides(error) == {0: 1, 1: 3}
    assert "most often" in str(error) and "most often" not in torch_errors.brief(error)


def test_an_error_of_the_device_is_a_crash_unless_memory_is_short():
    assert torch_errors.is_crash(torch.AcceleratorError("an illegal memory access"))
    assert not torch_errors.is_crash(torch.AcceleratorError("out of memory"))


def test_a_note_keeps_its_reason_between_processes_whatever_its_text_says():
    note = Note(Reason.REFUSED, "x permuted", "the check itself failed").of("lib.op")
    for copy in pickle.loads(pickle.dumps(note)), Note.from_list(note.to_list()):
        assert copy == "lib.op: x permuted: the check itself failed"
        assert copy.reason is Reason.REFUSED
