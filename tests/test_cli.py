import json

import pytest

from strideguard import cli
from strideguard.commands import doctor
from strideguard.process.forking import can_fork
from tests.support import assert_expected_inline, python

SCRIPT = """
import sys, torch

@torch.library.custom_op("script::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous() * 2

double.register_fake(lambda x: {fake})
print(__name__, sys.argv[1:], double(torch.ones(2, 3)).sum().item())
sys.exit({status})
"""


def test_doctor_shows_what_is_broken_and_mended(tmp_path, capsys, device):
    arguments = [
        "doctor",
        "-k",
        "view.dtype",
        "--device",
        device,
        "--json",
        str(tmp_path / "d.json"),
    ]
    assert cli.main(arguments) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"view.dtype crash mended", "1 mended, 0 still broken"} <= set(lines)
    assert json.loads((tmp_path / "d.json").read_text())["patches"][0]["verdict"] == "mended"


@pytest.mark.skipif(not can_fork(), reason="the workers have to inherit the change")
def test_doctor_fails_if_something_is_left_broken(monkeypatch, capsys):
    monkeypatch.setattr(doctor.selection, "DEFAULT", frozenset())
    monkeypatch.setattr("strideguard.patches.view.dtype.install", lambda edit: None)
    assert cli.main(["doctor", "-k", "view.dtype"]) == 1
    assert "STILL BROKEN" in capsys.readouterr().out


def test_run_keeps_the_arguments_and_the_exit_status(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT.format(fake="x.new_empty(x.shape)", status=7))
    done = python(
        "-m", "strideguard", "run", "-m", "job", "--json", "-k", cwd=tmp_path, check=False
    )
    assert (done.returncode, done.stdout) == (7, "__main__ ['--json', '-k'] 12.0\n")
    assert_expected_inline(
        done.stderr.splitlines()[-1],
        """0 faults; checked 1 call of 1 custom op in 6 layouts, and 0 calls of compiled graphs""",
    )


def test_run_fails_on_a_fault_and_its_repro_needs_no_script(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT.format(fake="torch.empty_like(x)", status=0))
    done = python(
        "-m",
        "strideguard",
        "run",
        "--json",
        "r.json",
        "job.py",
        "-m",
        "x",
        cwd=tmp_path,
        check=False,
    )
    assert (done.returncode, done.stdout) == (1, "__main__ ['-m', 'x'] 12.0\n")
    assert "job.py:8" in done.stderr and "your fake" in done.stderr
    (tmp_path / "job.py").unlink()
    (tmp_path / "repro.py").write_text(
        json.loads((tmp_path / "r.json").read_text())["faults"][0]["repro"]
    )
    assert "AssertionError: the kernel gives" in python(tmp_path / "repro.py", check=False).stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "give a script to run"),
        (["run", "missing.py"], "there is no script 'missing.py'"),
        (
            ["run", "--known", "missing.json", "x.py"],
            "cannot use the known-failures file missing.json",
        ),
        (["doctor", "-k", "nothing"], "-k matches no patch. Valid names: conv."),
        (["doctor", "--device", "tpu"], "the device must be cpu or cuda"),
        (["ops", "--dtype", "float33"], "torch has no dtype 'float33'"),
        (["ops", "--json", "missing/r.json"], "cannot write the report missing/r.json"),
    ],
)
def test_bad_arguments_are_explained(arguments, message, capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [])
    assert cli.main(arguments) == 2
    assert message in capsys.readouterr().err
