"""The examples in the docs run as printed. A page's blocks run in order, in one folder.

A Python block that starts with `# name.py` is saved, and any other is run. A text block is what
the block before it prints, line by line, where `...` stands for anything.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from strideguard.patches import NEWEST, OLDEST, PATCHES, torch_version
from strideguard.report.known import KnownFailures

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The reader's own, for commands that are shown on them.
THEIRS = {
    "train.py": "import torch\ntorch.compile(torch.sin)(torch.ones(3))\n",
    "test_theirs.py": "def test_nothing_compiled():\n    assert 1 + 1 == 2\n",
}
TESTED_ELSEWHERE = {"pip install .": "test_install.py", "strideguard doctor": "test_cli.py"}


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(language, text, folder):
    if language == "python":
        named = re.match(r"# (\w+\.py)\n", text)
        (folder / (named[1] if named else "example.py")).write_text(text)
        return [] if named else ["python example.py"]
    lines = text.splitlines() if language == "sh" else re.findall(r"- run: (pytest .*)", text)
    lines = [line.partition(" #")[0].strip() for line in lines]
    dry = f"make --dry-run -C {ROOT} "
    return [re.sub("^make ", dry, line) for line in lines if line not in TESTED_ELSEWHERE]


def is_printed(text, output):
    lines = [re.escape(line).replace(r"\.\.\.", ".*") for line in text.splitlines() if line]
    left = iter(re.sub(r"[\w./-]*/(\w+\.py)", r"\1", output).splitlines())
    return all(any(re.search(f"{line}$", each) for each in left) for line in lines)


def test_a_line_that_is_changed_or_out_of_order_is_not_printed():
    assert is_printed("at a.py:1\n\nb ... d", "at /x/a.py:1\nmore\nb c d\n")
    assert not is_printed("b\na", "a\nb\n") and not is_printed("1 fault", "1 faults")


@pytest.mark.slow
@pytest.mark.skipif(torch_version() != (2, 13), reason="the docs print what torch 2.13 says")
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.stem)
def test_the_examples_run_as_printed(page, tmp_path):
    for name, text in THEIRS.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    options = {"shell": True, "cwd": tmp_path, "env": {**os.environ, "PATH": path}, "text": True}
    found = blocks(page)
    for (language, text), (then, printed) in zip(found, [*found[1:], ("", "")], strict=True):
        assert language in ("python", "sh", "yaml", "json", "text")
        if language == "json":
            (tmp_path / "shown.json").write_text(text)
            assert KnownFailures(tmp_path / "shown.json").failures
        for line in commands(language, text, tmp_path):
            done = subprocess.run(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
            is_right = is_printed(printed, done.stdout) if then == "text" else not done.returncode
            assert is_right, f"{line}\n{done.stdout}"


@pytest.mark.slow
def test_the_program_of_make_example_gets_eagers_numbers():
    pytest.importorskip("transformers")
    printed = subprocess.check_output([sys.executable, ROOT / "examples/kept_crops.py"], text=True)
    gaps = re.findall(r"largest difference from eager (\S+)", printed)
    assert len(gaps) == 2 and max(map(float, gaps)) < 1e-3 and " conv." in printed, printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_between_pages_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        headings = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.M)
        anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
        assert not anchor or anchor in anchors, f"{file}#{anchor}"


def test_every_patch_has_its_row_and_its_range_of_versions():
    patches, versions = ((ROOT / f"docs/{page}.md").read_text() for page in ("patches", "versions"))
    for name, patch in PATCHES.items():
        assert f"\n| `{name}` | " in patches
        minors = [n for n in range(OLDEST[1], NEWEST[1] + 1) if patch.needed_on((2, n))]
        rows = [row for row in versions.splitlines() if f"`{name}`" in row]
        row = rows[0] if rows else next(row for row in versions.splitlines() if "All that" in row)
        assert row.startswith(f"| 2.{minors[0]} to 2.{minors[-1]} |"), name
