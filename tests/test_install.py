"""Each way of installing, into a new environment that sees this one's torch and tools."""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.install
ROOT = Path(__file__).parent.parent
LOADED = "import sys; print('strideguard' in sys.modules, 'torch' in sys.modules)"


def run(*command, cwd, **variables):
    clean = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=clean | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.mark.parametrize("way", ["wheel", "sdist", "git", "editable"])
def test_installed_it_is_inert_until_the_variable_is_set(way, tmp_path):
    source, home = tmp_path / "source", tmp_path / "env"
    ignored = shutil.ignore_patterns(
        ".*", "build", "dist", "*.egg-info", "__pycache__", "strideguard-fuzz"
    )
    shutil.copytree(ROOT, source, symlinks=True, ignore=ignored)
    venv.create(home, symlinks=True)
    python = home / "bin/python"
    packages = Path(run(python, "-c", "import site; print(site.getsitepackages()[0])", cwd=home))
    (packages / "zz_outer.pth").write_text("\n".join(site.getsitepackages()))
    target = ["-e", source]
    if way == "git":
        run("git", "init", "-q", cwd=source)
        run("git", "add", ".", cwd=source)
        run(
            "git",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.org",
            "commit",
            "-qm",
            "all",
            cwd=source,
        )
        target = [f"git+{source.as_uri()}"]
    elif way != "editable":
        run(
            sys.executable,
            "-c",
            f"from setuptools import build_meta as b; b.build_{way}('dist')",
            cwd=source,
        )
        target = list((source / "dist").iterdir())
    output = run(
        python,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-build-isolation",
        "--ignore-installed",
        "--no-deps",
        *target,
        cwd=home,
    )
    assert "Successfully installed strideguard" in output
    for folder in (home, source):
        assert run(python, "-c", LOADED, cwd=folder) == "False False"
        assert run(python, "-c", LOADED, cwd=folder, STRIDEGUARD="No") == "False False"
        assert run(python, "-c", LOADED, cwd=folder, STRIDEGUARD="1") == "True False"
        assert run(python, "-c", LOADED, cwd=folder, STRIDEGUARD_WATCH="off") == "False False"
        assert run(python, "-c", LOADED, cwd=folder, STRIDEGUARD_WATCH="warn") == "True False"
    found = "import strideguard.patches.conv as c, strideguard.search; print(c.__file__)"
    assert Path(run(python, "-c", found, cwd=home)).is_relative_to(tmp_path)
    assert run(home / "bin/strideguard", "--version", cwd=home)
