"""pytest on a repository that knows nothing of strideguard."""

import json
import textwrap

import pytest
import torch

from tests.support import python

REPOSITORY = """
import pytest, torch
from tests.harness import planted

x = torch.randn(4, 6)

def test_sound():
    for _ in range(3):
        planted.sound(x, x)

def test_wrong_fake():
    torch.ops.planted.fake_follows_input(x)

def test_wrong_fake_again():
    planted.fake_follows_input(x)

def test_segfault():
    planted.segfaults(x)

def test_known():
    planted.ignores_offset(x)

@pytest.mark.strideguard(False)
def test_opted_out():
    planted.ignores_strides(x, x)

@pytest.mark.strideguard(layouts=["offset"])
def test_fewer_layouts():
    planted.ignores_broadcast(x)

@pytest.mark.strideguard(layout="offset")
def test_bad_marker():
    pass

def test_side_effects_happen_once():
    calls, total, norm = [], torch.zeros(4, 6), torch.nn.BatchNorm1d(6)

    @torch.compile
    def step(x):
        calls.append(1)
        total.add_(1)
        return norm(x)

    step(x).sum().backward()
    assert calls == [1] and total.max() == 1 and norm.num_batches_tracked == 1
    assert torch.equal(norm.bias.grad, torch.full((6,), 4.0))

@pytest.mark.strideguard(ops=False)
def test_compiled():
    torch.compile(lambda x: planted.wrongly_flexible((x.t() + 1).contiguous()))(x)

def test_op_in_a_graph():
    torch.compile(lambda x: planted.ignores_row_padding(x))(x)

def test_fixture(strideguard):
    assert strideguard.check_op(planted.sound, (x, x)).ok
"""


def pytest_in(folder, *args):
    return python("-m", "pytest", "-p", "no:cacheprovider", "-rA", *args, cwd=folder, check=False)


@pytest.mark.parametrize(
    "workers", [pytest.param([], marks=pytest.mark.slow), ["-n", "2"]], ids=["serial", "xdist"]
)
def test_faults_fail_the_tests_that_met_them(workers, tmp_path):
    (tmp_path / "test_it.py").write_text(REPOSITORY)
    known = {"op": "planted::ignores_offset", "torch": torch.__version__[:4], "reason": "a [b] <c>"}
    (tmp_path / "known.json").write_text(json.dumps({"format": 1, "failures": [known]}))
    (tmp_path / "pytest.ini").write_text("[pytest]\nstrideguard_known = known.json\n")
    done = pytest_in(tmp_path, "--strideguard", "--strideguard-json=out/report.json", *workers)
    verdicts = {
        line.split()[1].partition("::")[2]: line.split()[0]
        for line in done.stdout.splitlines()
        if line.startswith(("PASSED", "FAILED", "ERROR"))
    }
    assert {name: v for name, v in verdicts.items() if v != "PASSED"} == {
        "test_wrong_fake": "FAILED",
        "test_wrong_fake_again": "FAILED",
        "test_segfault": "FAILED",
        "test_compiled": "FAILED",
        "test_op_in_a_graph": "FAILED",
        "test_bad_marker": "ERROR",
    }, done.stdout
    assert len(verdicts) == 12 and done.returncode == 1
    for text in (
        "and 1 more",
        "known: a [b] <c>",
        "4 faults and 1 known; checked",
        "3 calls of compiled graphs",
        "Its options are enabled, ops",
    ):
        assert text in done.stdout
    report = json.loads((tmp_path / "out/report.json").read_text())
    compiled = next(
        fault for fault in report["faults"] if fault["met_in"].endswith("test_compiled")
    )
    assert (report["format"], compiled["op"]) == (1, "planted.wrongly_flexible.default")
    assert compiled["source"].startswith(str(tmp_path / "test_it.py"))


def test_without_the_flag_nothing_is_imported(tmp_path):
    source = """
        import sys, pytest

        @pytest.mark.strideguard(False)
        def test_it():
            assert not {"strideguard", "torch"} & sys.modules.keys()

        def test_fixture(strideguard):
            pass
        """
    (tmp_path / "test_it.py").write_text(textwrap.dedent(source))
    assert "1 passed, 1 skipped" in pytest_in(tmp_path, "-W", "error", "--strict-markers").stdout


def test_the_ini_option_switches_it_on_and_a_damaged_file_stops_the_run(tmp_path):
    (tmp_path / "known.json").write_text('{"format": 1, "failures": [')
    (tmp_path / "pytest.ini").write_text(
        "[pytest]\nstrideguard = true\nstrideguard_known = known.json\n"
    )
    done = pytest_in(tmp_path)
    assert (
        done.returncode == 4
        and "known.json, so nothing was checked: Expecting value" in done.stderr
    )
