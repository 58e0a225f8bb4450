"""Traced strides on CUDA: against ATen's source, against a record, and against the device."""

from pathlib import Path

import pytest
import torch

import strideguard
from tests.gpu_path import strides

RECORDS = sorted((Path(__file__).parent / "records").glob("*.jsonl"))
LAST = (240, 1, 48, 8)


def formats_kept(name):
    results = strides.traced(name, LAST, torch.float32, "cuda:0")
    return [each.is_contiguous(memory_format=strides.OTHERS[name][1]) for each in results]


@pytest.mark.short
@pytest.mark.cuda_build
@pytest.mark.parametrize("name", strides.OTHERS)
def test_the_trace_has_the_format_that_cudas_source_gives(name):
    assert all(formats_kept(name))


@pytest.mark.short
@pytest.mark.cuda_build
@pytest.mark.parametrize("name", ["bilinear", "batch_norm_eval_backward", "mixed_dtypes"])
def test_stock_torch_has_not(name):
    with strideguard.disabled():
        assert not all(formats_kept(name))


@pytest.mark.parametrize("name", strides.OTHERS)
def test_the_trace_has_the_strides_of_the_devices_kernel(name, device):
    device = "cuda:0" if device == "cuda" else device
    entries = [each for each in strides.observed(device, [name]) if each["layout"] != "contiguous"]
    assert entries and not list(strides.departures(entries, device))


def test_a_record_is_replayed_and_a_wrong_entry_is_told(tmp_path):
    assert strides.main([str(tmp_path / "cpu.jsonl"), "--device=cpu", "-k", "roll"]) == 0
    head, entries = strides.read(tmp_path / "cpu.jsonl")
    assert head["gpu"] is None and len(entries) == len(strides.LAYOUTS)
    assert not list(strides.departures(entries, "cpu"))
    wrong = entries[0] | {"y": LAST}
    assert "roll, contiguous, float32" in next(strides.departures([wrong], "cpu"))


@pytest.mark.short
@pytest.mark.cuda_build
@pytest.mark.parametrize("path", RECORDS, ids=lambda path: path.stem)
def test_what_a_gpu_returned_is_what_is_traced(path):
    head, entries = strides.read(path)
    assert head["gpu"] and head["format"] == strides.FORMAT
    assert not list(strides.departures(entries, "cuda:0"))
