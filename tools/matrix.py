"""Runs the tests and `doctor` on each torch minor, against what the catalogue records."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from strideguard.patches import NEWEST, OLDEST, PATCHES

ROOT = Path(__file__).parent.parent
VERSIONS = [f"{OLDEST[0]}.{minor}" for minor in range(OLDEST[1], NEWEST[1] + 1)]


def build(home: Path, version: str) -> None:
    uv = [sys.executable, "-m", "uv", "--quiet", "--no-cache"]
    subprocess.run([*uv, "venv", "--seed", "--python", sys.executable, home], check=True)
    packages = [f"torch=={version}.*", "--editable", f"{ROOT}[test,triton]"]
    subprocess.run([*uv, "pip", "install", "--python", home, *packages], check=True)


def is_as_recorded(row: dict[str, str], version: str) -> bool:
    needed = PATCHES[row["patch"]].needed_on(tuple(map(int, version.split("."))))
    return row["verdict"] == ("mended" if needed else "not broken here")


def is_green(home: Path, version: str, workers: int) -> bool:
    python, report = home / "bin/python", home / "doctor.json"
    report.unlink(missing_ok=True)
    doctor = ["strideguard", "doctor", "--device=cpu", f"--workers={workers}", f"--json={report}"]
    tests = ["pytest", "-q", f"-n={workers}", "--dist=worksteal", "-m", "not install and not slow"]
    statuses = [
        subprocess.run([python, "-m", *each], cwd=ROOT).returncode for each in (doctor, tests)
    ]
    rows = json.loads(report.read_text())["patches"] if report.exists() else []
    others = [row for row in rows if not is_as_recorded(row, version)]
    for row in others:
        print(
            f"{row['patch']} on torch {version} is not as the catalogue records: {row['verdict']}"
        )
    return not any(statuses) and not others


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="*", default=VERSIONS, help="default: all")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep and reuse the environments here"
    )
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 4))
    options = parser.parse_args()
    if unknown := set(options.versions) - set(VERSIONS):
        parser.error(f"unknown version {min(unknown)}; valid are {', '.join(VERSIONS)}")
    verdicts = {}
    for version in options.versions:
        home = options.keep.absolute() / version if options.keep else Path(tempfile.mkdtemp())
        try:
            if not (home / "bin/python").exists():
                build(home, version)
            verdicts[version] = is_green(home, version, options.workers)
        finally:
            if not options.keep:
                shutil.rmtree(home)
    print(", ".join(f"{version}: {'green' if ok else 'RED'}" for version, ok in verdicts.items()))
    return int(not all(verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
