"""The scripts behind `make gpu-report` and `make matrix`."""

import pytest

from tools import gpu_report, matrix
from tools.gpu_report import Part

STATE = {"device": "cpu", "machine": {"GPU": None, "torch": "2.13.0"}}
PARTS = {
    "fails": Part("", [["-c", "pass"], ["-c", "raise SystemExit('# <b>why</b>')"]]),
    "slow": Part("", [["-c", "import time; print('so far'); time.sleep(600)"]]),
    "passes": Part("", [["-c", "pass"]]),
}


def test_the_report_goes_on_after_a_failure_and_keeps_what_was_cut_off(tmp_path):
    assert not gpu_report.report(PARTS, ["fails", "slow"], tmp_path, STATE, seconds=4)
    assert "| passes |  | not run |" in (tmp_path / "report.md").read_text()
    assert gpu_report.report(PARTS, ["passes"], tmp_path, STATE, seconds=60)
    page = (tmp_path / "report.md").read_text()
    for name, verdict in zip(PARTS, ["FAILED", "CUT OFF", "passed"], strict=True):
        assert f"| {name} |  | {verdict} |" in page
    assert "\n    so far\n" in page and "\n    # <b>why</b>\n" in page
    assert page.startswith("# strideguard on the CPU: nothing here ran on a GPU\n\ntorch 2.13.0\n")


def test_results_of_two_machines_are_not_mixed(tmp_path):
    gpu_report.report(PARTS, ["passes"], tmp_path, STATE, seconds=60)
    with pytest.raises(SystemExit, match="another device or other versions"):
        gpu_report.report(PARTS, ["passes"], tmp_path, STATE | {"device": "cuda"}, seconds=60)


def test_the_matrix_holds_each_verdict_against_the_catalogue():
    mended = {"patch": "view.freeze", "verdict": "mended"}
    assert matrix.is_as_recorded(mended, "2.14") and not matrix.is_as_recorded(mended, "2.15")
    assert matrix.is_as_recorded(mended | {"verdict": "not broken here"}, "2.15")
    assert not matrix.is_as_recorded(mended | {"verdict": "STILL BROKEN"}, "2.14")
