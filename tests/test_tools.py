"""The scripts behind `make gpu-report` and `make matrix`."""

import sys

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


@pytest.mark.parametrize("green", [True, False])
def test_the_matrix_writes_a_column_only_if_it_is_green(green, monkeypatch, tmp_path):
    (page := tmp_path / "versions.md").write_text(before := matrix.PAGE.read_text())
    monkeypatch.setattr(matrix, "PAGE", page)
    monkeypatch.setattr(matrix, "commit", lambda: "abc1234")
    monkeypatch.setattr(matrix, "build", lambda *_: None)
    monkeypatch.setattr(matrix, "examine", lambda *_: ({"conv.pools": "seen"}, green))
    monkeypatch.setattr(sys, "argv", ["matrix", "2.11"])
    assert matrix.main() == (not green)
    if green:
        assert "| `conv.pools` | seen | crash: fixed |" in page.read_text()
        assert "| measured on commit | abc1234 | " in page.read_text()
    else:
        assert page.read_text() == before
