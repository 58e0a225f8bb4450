"""The scripts behind `make gpu-report` and `make matrix`."""

import json
import shutil
import tarfile

import pytest

from tests.support import python
from tools import gpu_report, matrix
from tools.gpu_report import Part

STATE = {"device": "cpu", "machine": {"GPU": None, "torch": "2.13.0"}}
PARTS = {
    "fails": Part("", [["-c", "pass"], ["-c", "raise SystemExit('# <b>why</b>')"]]),
    "slow": Part("", [["-c", "import time; print('so far'); time.sleep(600)"]]),
    "passes": Part("", [["-c", "pass"]]),
}


def test_a_second_call_goes_on_from_the_archive_and_keeps_what_was_cut_off(tmp_path):
    (folder := tmp_path / "report").mkdir()
    assert not gpu_report.report(PARTS, [], folder, STATE, seconds=4)
    assert "| passes |  | not run |" in (folder / "report.md").read_text()
    for _ in range(2):  # the slow part gets one whole call, and no more
        shutil.rmtree(folder)
        folder.mkdir()
        assert not gpu_report.report(PARTS, [], folder, STATE, seconds=4)
    page = (folder / "report.md").read_text()
    for name, verdict in zip(PARTS, ["FAILED", "CUT OFF", "passed"], strict=True):
        assert f"| {name} |  | {verdict} |" in page
    assert "\n    so far\n    so far\n" in page
    assert page.count("\n    # <b>why</b>\n") == 1
    assert page.startswith("# strideguard on the CPU: nothing here ran on a GPU\n\ntorch 2.13.0\n")


def test_tests_that_are_cut_off_keep_their_tracebacks_and_their_failure(tmp_path):
    tests = "def test_a(): assert 1 == 2\ndef test_b(): os.getenv('CUT') and os._exit(9)"
    (tmp_path / "test_it.py").write_text(f"import os\n{tests}")
    flags = "-m", "pytest", "-q", "-p", "conftest", "--journal=journal"
    first = python(*flags, cwd=tmp_path, check=False, CUT="1")
    second = python(*flags, cwd=tmp_path, check=False)
    assert (first.returncode, second.returncode) == (9, 1)
    assert "assert 1 == 2" in first.stdout and "1 passed" in second.stdout


@pytest.mark.slow
def test_the_whole_report_is_rehearsed_on_a_cpu(tmp_path):
    flags = "--device=cpu", "--rehearsal", f"--out={tmp_path}/report", "--seconds=580"
    python(gpu_report.__file__, *flags, check=False)
    with tarfile.open(tmp_path / "report.tar.gz") as archive:
        results = json.load(archive.extractfile("./state.json"))["parts"]
    page = (tmp_path / "report/report.md").read_text()
    assert results.keys() == gpu_report.parts_for("cpu", tmp_path, 2, True).keys(), page
    failed = {name for name, result in results.items() if result["verdict"] != "passed"}
    for name in failed:  # a second of timing may miss a benchmark's limit
        assert (tmp_path / f"report/{name}.0.log").read_text().endswith("is missed.\n"), page


def test_results_of_two_machines_are_not_mixed(tmp_path):
    gpu_report.report(PARTS, ["passes"], tmp_path, STATE, seconds=60)
    with pytest.raises(SystemExit, match="another device or other versions"):
        gpu_report.report(PARTS, ["passes"], tmp_path, STATE | {"device": "cuda"}, seconds=60)


def test_the_matrix_holds_each_verdict_against_the_catalogue():
    mended = {"patch": "view.freeze", "verdict": "mended"}
    assert matrix.is_as_recorded(mended, "2.14") and not matrix.is_as_recorded(mended, "2.15")
    assert matrix.is_as_recorded(mended | {"verdict": "not broken here"}, "2.15")
    assert not matrix.is_as_recorded(mended | {"verdict": "STILL BROKEN"}, "2.14")
