"""Runs the tests and `doctor` on each torch minor, and writes the table in docs/versions.md."""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from strideguard.patches import NEWEST, OLDEST, PATCHES

ROOT = Path(__file__).parent.parent
VERSIONS = [f"{OLDEST[0]}.{minor}" for minor in range(OLDEST[1], NEWEST[1] + 1)]
PAGE = ROOT / "docs/versions.md"
COMMIT = "measured on commit"


def commit() -> str:
    def git(*args: str) -> str:
        return subprocess.check_output(["git", *args], cwd=ROOT, text=True).strip()

    if git("status", "--porcelain", "--", ".", ":!docs"):
        sys.exit("The table names the commit that it was measured on: commit your changes first.")
    return git("rev-parse", "--short", "HEAD")


def build(home: Path, version: str) -> None:
    uv = [sys.executable, "-m", "uv", "--quiet", "--no-cache"]
    subprocess.run([*uv, "venv", "--seed", "--python", sys.executable, home], check=True)
    packages = [f"torch=={version}.*", "--editable", f"{ROOT}[test,triton]"]
    subprocess.run([*uv, "pip", "install", "--python", home, *packages], check=True)


def cell(row: dict[str, str], version: str) -> tuple[str, bool]:
    """What the table says, and whether it is what the patch records."""
    needed = PATCHES[row["patch"]].needed_on(tuple(map(int, version.split("."))))
    if row["verdict"] == "mended":
        return f"{row['stock']}: fixed", needed
    if row["verdict"] == "not broken here":
        return "not needed", not needed
    return f"**{row['verdict'].lower()}**", False


def examine(home: Path, version: str, workers: int) -> tuple[dict[str, str], bool]:
    python, report = home / "bin/python", home / "doctor.json"
    report.unlink(missing_ok=True)
    doctor = ["strideguard", "doctor", "--device=cpu", f"--workers={workers}", f"--json={report}"]
    tests = ["pytest", "-q", f"-n={workers}", "--dist=worksteal", "-m", "not install and not slow"]
    statuses = [
        subprocess.run([python, "-m", *each], cwd=ROOT).returncode for each in (doctor, tests)
    ]
    rows = json.loads(report.read_text())["patches"] if report.exists() else []
    cells = {row["patch"]: cell(row, version) for row in rows}
    for name, (text, as_recorded) in cells.items():
        if not as_recorded:
            print(f"{name} on torch {version} is not as patches/__init__.py records: {text}")
    green = not any(statuses) and all(as_recorded for _, as_recorded in cells.values())
    return {name: text for name, (text, _) in cells.items()}, green


def write_table(columns: dict[str, dict[str, str]]) -> None:
    """Replace these versions' columns, and keep the others."""
    page = PAGE.read_text()
    old = re.search(r"^\| patch \|.*?(?=\n\n|\Z)", page, re.MULTILINE | re.DOTALL)
    assert old, f"{PAGE} has no table"
    head, _, *rows = (
        [text.strip(" `") for text in line.split("|")[1:-1]] for line in old[0].splitlines()
    )
    table = {version: {row[0]: row[n] for row in rows} for n, version in enumerate(head)} | columns
    lines = [["patch", *VERSIONS], ["---"] * (len(VERSIONS) + 1)]
    lines += [
        [f"`{name}`", *(table.get(v, {}).get(name, "not run") for v in VERSIONS)]
        for name in PATCHES
    ]
    lines.append([COMMIT, *(table.get(v, {}).get(COMMIT, "not recorded") for v in VERSIONS)])
    PAGE.write_text(page.replace(old[0], "\n".join(f"| {' | '.join(line)} |" for line in lines)))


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
    verdicts, measured = {}, {COMMIT: commit()}
    for version in options.versions:
        home = options.keep.absolute() / version if options.keep else Path(tempfile.mkdtemp())
        try:
            if not (home / "bin/python").exists():
                build(home, version)
            column, verdicts[version] = examine(home, version, options.workers)
        finally:
            if not options.keep:
                shutil.rmtree(home)
        if verdicts[version]:
            write_table({version: column | measured})
    print(", ".join(f"{version}: {'green' if ok else 'RED'}" for version, ok in verdicts.items()))
    return int(not all(verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
