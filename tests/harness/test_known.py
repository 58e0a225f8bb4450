"""The known-failures file, as people write it."""

import json

import pytest
import torch

from strideguard.report.known import KnownFailures
from strideguard.report.report import Fault


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[]", "must be an object"),
        ('{"format": 3, "failures": []}', "its format is 3"),
        ('{"format": 2, "failures": [], "contiguous": [{"argument": "x"}]}', 'has no "op"'),
        ('{"format": 1, "failures": [{"torch": "2.13"}]}', 'entry 1 has no "op"'),
        ('{"format": 1, "failures": [{"op": "a::b", "torch": 2.1}]}', "write a version as"),
        (
            '{"format": 1, "failures": [{"op": "a::b", "version": "2.13"}]}',
            "unknown field 'version'",
        ),
    ],
)
def test_a_damaged_known_failures_file_is_explained(text, complaint, tmp_path):
    (tmp_path / "known.json").write_text(text)
    with pytest.raises(ValueError, match=complaint):
        KnownFailures(tmp_path / "known.json")


def test_a_known_failure_holds_for_its_op_kind_and_version_only(tmp_path):
    entries = [
        {"op": "a::old", "torch": ["2.1", "1"]},
        {"op": "a.b", "kind": "fake", "reason": "why"},
    ]
    (tmp_path / "known.json").write_text(
        json.dumps({"format": 1, "failures": entries}), "utf-8-sig"
    )
    known = KnownFailures(tmp_path / "known.json")
    faults = [
        ("fake", "a.b.default"),
        ("values", "a.b.default"),
        ("fake", "a.bc.default"),
        ("fake", "a.old.default"),
    ]
    assert [known.reason_for(Fault(kind, "", op)) for kind, op in faults] == [
        "why",
        None,
        None,
        None,
    ]


@pytest.fixture
def matches(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.13.1+cu130")

    def read(**entry):
        failures = [{"op": "lib::Scale", **entry}]
        (tmp_path / "known.json").write_text(json.dumps({"format": 1, "failures": failures}))
        fault = Fault("fake", "", "lib.Scale.default")
        return bool(KnownFailures(tmp_path / "known.json").reason_for(fault))

    return read


@pytest.mark.parametrize(
    "op",
    ["torch.ops.lib.Scale", "torch.ops.lib.Scale.default", "LIB::scale", " lib :: Scale ", "Scale"],
)
def test_an_op_matches_however_it_is_spelt(op, matches):
    assert matches(op=op, kind=" Fake")
    assert not matches(op=op.lower().replace("scale", "scale2"))


@pytest.mark.parametrize(
    ("holds", "fails"),
    [
        (" 2.13 ", "2.1"),
        ("2.13.*", "2.13.0"),
        ("v2.13.1+cpu", "v2.12.1+cpu"),
        ("2.11-2.13", "2.11 to 2.12"),
        (">=2.11, <2.14", ">=2.11,<2.13"),
        ("<=2.13", ">2.13"),
        ("2.12+", "2.14+"),
        ("2.12, 2.13", "!=2.13"),
        (["2.11", ">=2.13"], ["2.11", ">=2.14"]),
    ],
)
def test_versions_and_ranges(holds, fails, matches):
    assert matches(torch=holds) and not matches(torch=fails)


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ({"op": "lib::*"}, r"entry 1 has the op 'lib::\*'"),
        ({"op": "torch.add"}, "the op 'torch.add'"),
        ({"kind": "fakes"}, "the kind 'fakes'; valid are"),
        ({"torch": "nightly"}, "the version 'nightly'"),
        ({"torch": [">=2.11", "<2.13"]}, 'write one range as ">=2.11,<2.13"'),
    ],
)
def test_an_entry_that_could_never_match_is_refused_by_name(entry, complaint, matches):
    with pytest.raises(ValueError, match=complaint):
        matches(**entry)
